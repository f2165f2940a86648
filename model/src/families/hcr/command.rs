//! The command register, and one command's mailboxes.

use alloc::vec::Vec;

use bareverbs::layout::Layout;

use super::layout::{CommandRegister as Register, Eqe, EventType, MAILBOX_SIZE, Opcode, Status};
use super::{Outcome, Refusal};
use crate::function::{Function, require, violation};
use crate::{Command, Rule};

/// The offset of the word that starts a command.
const CONTROL: usize = Register::GO.offset();

pub(crate) struct CommandPort {
    register: Register,
    /// Whether each command must flip the toggle bit.
    toggles: bool,
    /// The driver has seen the waiting command's `GO` bit still set.
    polled: bool,
    /// The status that an injected fault has chosen for the waiting command.
    injected: Option<Status>,
}

impl CommandPort {
    pub(crate) fn new(toggles: bool) -> Self {
        Self { register: Register::ZERO, toggles, polled: false, injected: None }
    }

    pub(crate) fn is_due(&self, function: &Function) -> bool {
        self.register.get(Register::GO) && !function.faults.hanging
    }

    /// Whether a read should first let the command run. None ends before it was seen to be
    /// running or time has passed, so that a driver which does not wait is caught.
    pub(crate) fn has_waited(&mut self, offset: usize) -> bool {
        offset == CONTROL && core::mem::replace(&mut self.polled, true)
    }

    pub(crate) fn read(&self, offset: usize) -> [u8; 4] {
        core::array::from_fn(|byte| self.register.0[offset + byte])
    }

    /// Tells whether that started a command which ends in an event.
    pub(crate) fn write(&mut self, function: &mut Function, offset: usize, word: [u8; 4]) -> bool {
        let before = self.register;
        if before.get(Register::GO) {
            let opcode = before.get(Register::OPCODE);
            violation!(function, CommandProtocol, "the register was written during {opcode:?}");
            return false;
        }
        self.register.0[offset..][..4].copy_from_slice(&word);
        if !self.register.get(Register::GO) {
            return false;
        }
        let opcode = self.register.get(Register::OPCODE);
        if self.toggles && self.register.get(Register::TOGGLE) == before.get(Register::TOGGLE) {
            violation!(function, CommandProtocol, "{opcode:?} did not flip the toggle bit");
            // The card takes it for the last command, which it has done.
            function.faults.hanging = true;
        }
        function.start_command();
        (self.polled, self.injected) = (false, function.faults.command(opcode.0).map(Status));
        self.register.get(Register::EVENT)
    }

    /// The waiting command, and the failure that was injected in its place.
    pub(crate) fn start(&self, function: &Function) -> Option<(Call, Option<Refusal>)> {
        let call = || Call {
            opcode: self.register.get(Register::OPCODE),
            variant: self.register.get(Register::OP_MODIFIER),
            modifier: self.register.get(Register::INPUT_MODIFIER),
            input: self.register.get(Register::INPUT),
            output: self.register.get(Register::OUTPUT),
            inbox: Vec::new(),
            outbox: Vec::new(),
        };
        self.is_due(function).then(|| (call(), self.injected.map(Refusal)))
    }

    /// Ends and logs a command, and returns its event if it asked for one.
    pub(crate) fn finish(
        &mut self,
        function: &mut Function,
        call: Call,
        outcome: Outcome,
    ) -> Option<Eqe> {
        let status = outcome.map_or_else(|Refusal(status)| status, |()| Status::OK);
        self.register.set(Register::OUTPUT, call.output);
        self.register.set(Register::STATUS, status);
        self.register.set(Register::GO, false);
        function.log.command(Command {
            opcode: call.opcode.0,
            name: call.opcode.name(),
            op_modifier: call.variant,
            input_modifier: call.modifier,
            input: call.input,
            inbox: call.inbox,
            output: call.output,
            outbox: call.outbox,
            status: status.0,
        });
        self.register.get(Register::EVENT).then(|| {
            Eqe::ZERO
                .with(Eqe::TYPE, EventType::COMMAND)
                .with(Eqe::TOKEN, self.register.get(Register::TOKEN))
                .with(Eqe::STATUS, status)
                .with(Eqe::OUTPUT, call.output)
        })
    }
}

/// A command that is running.
pub(crate) struct Call {
    pub(crate) opcode: Opcode,
    /// The operation modifier.
    pub(crate) variant: u8,
    /// The input modifier.
    pub(crate) modifier: u32,
    pub(crate) input: u64,
    /// The output mailbox, or where an immediate result goes.
    pub(crate) output: u64,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
}

impl Call {
    fn check_mailbox(&self, function: &mut Function, address: u64) -> Result<(), Rule> {
        let aligned = address.is_multiple_of(MAILBOX_SIZE as u64);
        require!(function, aligned, Misaligned, "{:?} has a mailbox at {address:#x}", self.opcode);
        Ok(())
    }

    /// Reads `length` bytes, which is at most a mailbox.
    pub(crate) fn read(&mut self, function: &mut Function, length: usize) -> Result<&[u8], Rule> {
        self.check_mailbox(function, self.input)?;
        self.inbox.resize(length, 0);
        function.read(self.input, &mut self.inbox)?;
        Ok(&self.inbox)
    }

    pub(crate) fn load<L: Layout>(&mut self, function: &mut Function) -> Result<L, Rule> {
        Ok(L::read_from(self.read(function, L::SIZE)?).unwrap_or(L::ZERO))
    }

    pub(crate) fn reply(&mut self, function: &mut Function, bytes: impl AsRef<[u8]>) -> Outcome {
        self.check_mailbox(function, self.output)?;
        self.outbox = bytes.as_ref().to_vec();
        Ok(function.write(self.output, &self.outbox)?)
    }

    pub(crate) fn unknown(&self, function: &mut Function) -> Outcome {
        let (opcode, variant) = (self.opcode, self.variant);
        Err(violation!(function, UnknownCommand, "{opcode:?} with modifier {variant}").into())
    }
}
