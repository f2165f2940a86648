//! Firmware requests and commands that the caller makes up.

use super::card::Card;
use crate::families::bnxt_re::layout::{
    CommandEvent, CommandHeader, Opcode, RequestHeader, RequestKind, SLOT_SIZE,
};
use crate::{Device, Error, Quantity, Result};

/// The most bytes in a request or its reply.
const MAX_REQUEST: usize = 4096;
/// The most bytes in a command or its answer: what a size in slots can say.
const MAX_COMMAND: usize = u8::MAX as usize * SLOT_SIZE;

fn card(device: &Device) -> Result<&Card> {
    let missing = Error::Invalid("that command needs a bnxt_re card that no kernel drives");
    device.control().firmware().and_then(|it| it.downcast_ref()).ok_or(missing)
}

fn within(bytes: &[u8], least: usize, most: usize) -> Result<()> {
    Quantity::BufferBytes.within(bytes.len() as u64, least as u64, most as u64)
}

/// Sends any firmware request (HWRM) to a card that our own driver has brought up.
///
/// `request` has 16 to 4096 bytes, and its header is filled in here. `reply` gets the reply, header
/// included, and then zeros. The firmware's refusal is an [`Error::Command`], and `reply` then has
/// its whole status.
///
/// ```
/// use bareverbs::bnxt_re::layout::{RequestKind, VersionReply, VersionRequest};
/// use bareverbs_model::{Fabric, Model};
///
/// let device = Fabric::new().add(Model::BnxtRe)?.open()?;
/// let (mut request, mut reply) = (VersionRequest::ZERO, VersionReply::ZERO);
/// // SAFETY: a query changes nothing.
/// unsafe { bareverbs::bnxt_re::request(&device, RequestKind::VER_GET, &mut request.0, &mut reply.0)? };
/// assert_eq!(reply.get(VersionReply::CHIP).name(), Some("BCM57508"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Safety
///
/// The DMA that it starts or allows is sound. It takes nothing from the card, and changes nothing
/// there, that the driver or a live object relies on.
pub unsafe fn request(
    device: &Device,
    kind: RequestKind,
    request: &mut [u8],
    reply: &mut [u8],
) -> Result<()> {
    let card = card(device)?;
    within(request, RequestHeader::SIZE, MAX_REQUEST)?;
    within(reply, 0, MAX_REQUEST)?;
    reply.fill(0);
    card.state().requests.exchange(kind, request, reply)
}

/// Runs any RoCE command on a card that our own driver has brought up, and returns its event.
///
/// `command` has 16 to 4080 bytes, and its header is filled in here but for its flags. `answer` is
/// empty unless it is a query. The firmware's refusal is an [`Error::Command`].
///
/// ```
/// use bareverbs::bnxt_re::layout::{CommandHeader, Opcode, RoceLimits};
/// use bareverbs_model::{Fabric, Model};
///
/// let device = Fabric::new().add(Model::BnxtRe)?.open()?;
/// let (mut command, mut limits) = (CommandHeader::ZERO, RoceLimits::ZERO);
/// // SAFETY: a query changes nothing.
/// unsafe { bareverbs::bnxt_re::command(&device, Opcode::QUERY_FUNC, &mut command.0, &mut limits.0)? };
/// assert_eq!(limits.get(RoceLimits::MAX_SGES), 6);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Safety
///
/// As for [`request`].
pub unsafe fn command(
    device: &Device,
    opcode: Opcode,
    command: &mut [u8],
    answer: &mut [u8],
) -> Result<CommandEvent> {
    let card = card(device)?;
    within(command, CommandHeader::SIZE, MAX_COMMAND)?;
    within(answer, 0, MAX_COMMAND)?;
    // Its end could not be told from a queue's failure, and the card would be given up.
    if opcode >= Opcode::QP_ERROR {
        return Err(Error::Invalid("the opcodes from 0xc0 mark events, and are no commands"));
    }
    card.state().commands.ask(opcode, command, answer)
}
