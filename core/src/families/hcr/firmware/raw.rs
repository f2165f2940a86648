//! Firmware commands that the caller makes up.

use super::card::State;
use crate::backend::{Lock, Private};
use crate::families::hcr::layout::{CommandRegister, MAILBOX_SIZE, Opcode};
use crate::{Device, Error, Quantity, Result};

/// Any firmware command, for an mlx4 or mthca card that our own driver has brought up.
///
/// It takes its turn among the driver's own commands and uses the driver's mailboxes. A command
/// that does not end in time stops the card, as any other does.
///
#[doc = crate::verbs::example!()]
/// use bareverbs::mlx4::Command;
/// use bareverbs::mlx4::layout::{Opcode, QueryFirmware, Status};
///
/// let mut answer = QueryFirmware::ZERO;
/// // SAFETY: a query changes nothing.
/// unsafe { Command::new(Opcode::QUERY_FW).output(answer.as_mut()).run(&device)? };
/// assert_eq!(answer.get(QueryFirmware::MAJOR), 2);
///
/// // SAFETY: the firmware has no such command.
/// let refusal = unsafe { Command::new(Opcode(0xabc)).run(&device) };
/// assert!(matches!(refusal, Err(Error::Command { status, .. }) if status == Status::BAD_OPCODE.0));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a command does nothing until it is run"]
pub struct Command<'a> {
    opcode: Opcode,
    op_modifier: u8,
    input_modifier: u32,
    input: Input<'a>,
    output: Option<&'a mut [u8]>,
}

#[derive(Debug)]
enum Input<'a> {
    Immediate(u64),
    Mailbox(&'a [u8]),
}

impl<'a> Command<'a> {
    /// A command whose other fields are zero.
    pub const fn new(opcode: Opcode) -> Self {
        Self { opcode, op_modifier: 0, input_modifier: 0, input: Input::Immediate(0), output: None }
    }

    /// Selects a variant of the command.
    pub fn op_modifier(self, op_modifier: u8) -> Self {
        Self { op_modifier, ..self }
    }

    /// Sets the input modifier: usually an object's number or a count.
    pub fn input_modifier(self, input_modifier: u32) -> Self {
        Self { input_modifier, ..self }
    }

    /// Sets the input parameter to a number, in place of a mailbox.
    pub fn immediate(self, value: u64) -> Self {
        Self { input: Input::Immediate(value), ..self }
    }

    /// Gives it an input mailbox, with up to 4096 bytes and then zeros.
    pub fn input(self, bytes: &'a [u8]) -> Self {
        Self { input: Input::Mailbox(bytes), ..self }
    }

    /// Gives it an output mailbox, whose first bytes are copied here if it succeeds. Up to 4096.
    pub fn output(self, bytes: &'a mut [u8]) -> Self {
        Self { output: Some(bytes), ..self }
    }

    /// Runs it, and returns its immediate result, or zero if it has an output mailbox. The
    /// firmware's refusal is an [`Error::Command`].
    ///
    /// # Safety
    ///
    /// The DMA that it starts or allows is sound. It takes nothing from the card, and changes
    /// nothing there, that the driver or a live object relies on.
    pub unsafe fn run(self, device: &Device) -> Result<u64> {
        let state = device.control().firmware().and_then(|it| it.downcast_ref());
        let state: &Lock<Private<State>> = state.ok_or(Error::Invalid(
            "that command needs an mlx4 or mthca card that no kernel drives",
        ))?;
        let fits =
            |bytes: &[u8]| Quantity::BufferBytes.at_most(bytes.len() as u64, MAILBOX_SIZE as u64);
        if u64::from(self.opcode.0) > CommandRegister::OPCODE.max() {
            return Err(Error::Invalid("a command's opcode is at most 0xfff"));
        }
        fits(self.output.as_deref().unwrap_or_default())?;
        let command = self.opcode.on(self.input_modifier).variant(self.op_modifier);
        let commands = &mut state.lock(device.clock()).commands;
        let (command, input) = match self.input {
            Input::Immediate(value) => (command, value),
            Input::Mailbox(bytes) => {
                fits(bytes)?;
                commands.stage(bytes);
                (command.staged(), 0)
            }
        };
        let Some(output) = self.output else { return commands.run(command, input) };
        commands.fetch_with(command, input)?;
        commands.copy_answer(0, output);
        Ok(0)
    }
}
