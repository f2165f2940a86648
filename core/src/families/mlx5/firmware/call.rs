//! A firmware command before it is run, and what a refusal of one means.

use crate::Error;
use crate::driver::pages::Pages;
use crate::families::mlx5::layout::{CommandHead, HEAD_BYTES, Opcode, Status};
use crate::layout::Layout;

/// Bus addresses that follow a command's body: how many, and each by its index.
pub type List<'a> = (u32, &'a dyn Fn(u32) -> u64);

#[derive(Clone, Copy)]
#[must_use]
pub struct Call<'a> {
    pub head: CommandHead,
    /// What follows the head.
    pub body: &'a [u8],
    pub list: List<'a>,
    /// The least length of the command, which zeros make up.
    pub least_bytes: usize,
    pub reply_bytes: usize,
}

impl Opcode {
    /// The command about the object with that number.
    pub(super) fn on<'a>(self, number: u32) -> Call<'a> {
        let head =
            CommandHead::ZERO.with(CommandHead::OPCODE, self).with(CommandHead::NUMBER, number);
        Call { head, body: &[], list: (0, &|_| 0), least_bytes: 0, reply_bytes: HEAD_BYTES }
    }

    pub(super) fn plain<'a>(self) -> Call<'a> {
        self.on(0)
    }

    /// The command with that layout, of whose head only the opcode is replaced.
    pub(super) fn with(self, command: &impl Layout) -> Call<'_> {
        self.with_bytes(command.as_ref())
    }

    pub(super) fn with_bytes(self, command: &[u8]) -> Call<'_> {
        let head = CommandHead::read_padded(command).with(CommandHead::OPCODE, self);
        Call { head, body: command.get(HEAD_BYTES..).unwrap_or_default(), ..self.plain() }
    }
}

impl<'a> Call<'a> {
    pub fn number(self, number: u32) -> Self {
        Self { head: self.head.with(CommandHead::NUMBER, number), ..self }
    }

    pub fn modifier(self, modifier: u16) -> Self {
        Self { head: self.head.with(CommandHead::MODIFIER, modifier), ..self }
    }

    pub fn argument(self, argument: u32) -> Self {
        Self { head: self.head.with(CommandHead::ARGUMENT, argument), ..self }
    }

    pub fn body(self, body: &'a [u8]) -> Self {
        Self { body, ..self }
    }

    /// Runs `then` on the same command, with those pages after it.
    pub fn with_pages<T>(self, pages: &Pages<'_>, then: impl FnOnce(Call<'_>) -> T) -> T {
        then(Call { list: (pages.count() as u32, &|index| pages.page(index)), ..self })
    }

    pub fn bytes(&self) -> usize {
        (HEAD_BYTES + self.body.len() + self.list.0 as usize * size_of::<u64>())
            .max(self.least_bytes)
    }
}

impl Status {
    /// The error for a command, with the number that Linux's `cmd_status_to_err` gives. There, a
    /// command that the firmware lacks is `EINVAL` too, which would hide that it is unsupported.
    pub(super) fn refusal(self, opcode: Opcode, syndrome: u32) -> Error {
        use crate::error::errno::*;
        let errno = match self {
            Self::BAD_OPCODE => EOPNOTSUPP,
            Self::BAD_PARAMETER | Self::BAD_RESOURCE | Self::BAD_RESOURCE_STATE => EINVAL,
            Self::BAD_INDEX | Self::BAD_QP_STATE | Self::BAD_MAD | Self::BAD_SIZE => EINVAL,
            Self::RESOURCE_BUSY => EBUSY,
            Self::NOT_READY | Self::NO_RESOURCES => EAGAIN,
            Self::EXCEEDS_LIMIT => ENOMEM,
            _ => EIO,
        };
        Error::refused(opcode.name().unwrap_or("a command"), self.0, syndrome, errno)
    }

    /// Whether `error` is a command's refusal with this status.
    pub(super) fn caused(self, error: Error) -> bool {
        matches!(error, Error::Command { status, .. } if status == self.0)
    }
}
