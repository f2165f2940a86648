//! What a card remembers of its driver: violations and firmware commands.

use alloc::collections::VecDeque;
use alloc::string::ToString;
use alloc::vec::Vec;
use core::fmt;

use crate::{Rule, Violation};

/// The first violations explain the later ones, so those past this many are dropped.
const MAX_VIOLATIONS: usize = 256;

/// One firmware command, as the card saw and answered it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Command {
    /// The family's number for the command.
    pub opcode: u16,
    /// Its name, if it has one.
    pub name: Option<&'static str>,
    /// The variant of the command.
    pub op_modifier: u8,
    /// Usually an object's number or a count.
    pub input_modifier: u32,
    /// The input mailbox's bus address, or the immediate input.
    pub input: u64,
    /// The bytes that the card read from the input mailbox.
    pub inbox: Vec<u8>,
    /// The output mailbox's bus address, or the immediate result.
    pub output: u64,
    /// The bytes that the card wrote to the output mailbox.
    pub outbox: Vec<u8>,
    /// The family's code for how it ended. Zero is success.
    pub status: u8,
}

#[derive(Default)]
pub(crate) struct Log {
    pub(crate) violations: Vec<Violation>,
    pub(crate) commands: VecDeque<Command>,
    max_commands: usize,
}

impl Log {
    pub(crate) fn new(max_commands: usize) -> Self {
        Self { max_commands, ..Self::default() }
    }

    pub(crate) fn violation(&mut self, rule: Rule, detail: fmt::Arguments<'_>) {
        if self.violations.len() < MAX_VIOLATIONS {
            self.violations.push(Violation { rule, detail: detail.to_string() });
        }
    }

    pub(crate) fn command(&mut self, command: Command) {
        self.commands.push_back(command);
        if self.commands.len() > self.max_commands {
            self.commands.pop_front();
        }
    }
}
