//! Firmware commands that the caller makes up.

use super::card::Card;
use super::slots::MAX_REPLY;
use crate::families::mlx5::layout::{CommandHead, HEAD_BYTES};
use crate::layout::Layout;
use crate::{Device, Error, Quantity, Result};

/// The most bytes in a command: enough for a list of 131,000 pages.
const MAX_COMMAND: usize = 1 << 20;

/// Runs any firmware command on an mlx5 card that our own driver has brought up.
///
/// `command` has 16 bytes to 1 MiB, and starts with its [`CommandHead`]. `reply` has 16 to 4112
/// bytes, which is the length that the firmware is told, and is filled if the command succeeds. The
/// firmware's refusal is an [`Error::Command`]. A command that does not end in time stops the card,
/// as any other does.
///
/// ```
/// use bareverbs::mlx5::layout::{CommandHead, IssiReply, Opcode};
/// use bareverbs_model::{Fabric, Model};
///
/// let device = Fabric::new().add(Model::Mlx5)?.open()?;
/// let (query, mut reply) = (CommandHead::ZERO.with(CommandHead::OPCODE, Opcode::QUERY_ISSI), IssiReply::ZERO);
/// // SAFETY: a query changes nothing.
/// unsafe { bareverbs::mlx5::command(&device, &query.0, &mut reply.0)? };
/// assert_eq!(reply.get(IssiReply::CURRENT), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Safety
///
/// The DMA that it starts or allows is sound. It takes nothing from the card, and changes nothing
/// there, that the driver or a live object relies on.
pub unsafe fn command(device: &Device, command: &[u8], reply: &mut [u8]) -> Result<()> {
    let missing = Error::Invalid("that command needs an mlx5 card that no kernel drives");
    let card: &Card =
        device.control().firmware().and_then(|it| it.downcast_ref()).ok_or(missing)?;
    for (len, most) in [(command.len(), MAX_COMMAND), (reply.len(), MAX_REPLY)] {
        Quantity::BufferBytes.within(len as u64, HEAD_BYTES as u64, most as u64)?;
    }
    let call = CommandHead::read_padded(command).get(CommandHead::OPCODE).with_bytes(command);
    card.state().commands.fetch(call, 0, reply)
}
