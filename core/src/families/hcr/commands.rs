//! Firmware commands, one at a time and polled for.
//!
//! A command that does not end in time stops the card for good, so a late reply has no later
//! command to be taken for, and no mailbox to write.

use core::ptr::NonNull;
use core::time::Duration;

use super::function::Function;
use super::layout::{COMMAND_REGISTER, CommandRegister, MAILBOX_SIZE, Opcode, POLL_TOKEN, Status};
use crate::backend::{Deadline, DmaBuffer};
use crate::hal::barrier;
use crate::layout::Layout;
use crate::logging::step;
use crate::{Error, Result};

const TIMEOUT: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_micros(4);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// A command and its modifiers. It is small enough to be passed in registers.
#[derive(Clone, Copy)]
pub struct Command {
    opcode: Opcode,
    variant: u8,
    is_staged: bool,
    number: u32,
}

impl Opcode {
    /// This command, with `number` as its input modifier.
    pub(crate) const fn on(self, number: u32) -> Command {
        Command { opcode: self, variant: 0, is_staged: false, number }
    }

    /// This command, with no input.
    pub(crate) const fn plain(self) -> Command {
        self.on(0)
    }

    fn label(self) -> &'static str {
        self.name().unwrap_or("a firmware command")
    }
}

impl Command {
    /// Sets the operation modifier.
    pub const fn variant(self, variant: u8) -> Self {
        Self { variant, ..self }
    }

    /// Makes the input mailbox its input parameter.
    pub const fn staged(self) -> Self {
        Self { is_staged: true, ..self }
    }
}

impl Status {
    /// The error for the command `name`, with the number that Linux's `mlx4_status_to_errno` gives.
    fn refusal(self, name: &'static str) -> Error {
        use crate::error::errno::*;
        let errno = match self {
            Self::BAD_OPCODE => EPERM,
            Self::BAD_PARAMETER | Self::BAD_QP_STATE | Self::BAD_MAD => EINVAL,
            Self::BAD_SYSTEM_STATE => ENXIO,
            Self::BAD_RESOURCE | Self::BAD_RESOURCE_STATE | Self::BAD_INDEX => EBADF,
            Self::RESOURCE_BUSY | Self::WINDOW_BOUND => EBUSY,
            Self::EXCEEDS_LIMIT | Self::BAD_SIZE => ENOMEM,
            Self::BAD_FLASH | Self::BAD_SEGMENT => EFAULT,
            Self::ICM_ERROR => ENFILE,
            Self::NO_ATTACHED_MEMORY => EAGAIN,
            Self::NEEDS_MULTI_FUNCTION => EACCES,
            _ => EIO,
        };
        Error::refused(name, self.0, 0, errno)
    }

    /// Whether `error` is a command's refusal with this status.
    pub(crate) fn caused(self, error: Error) -> bool {
        matches!(error, Error::Command { status, .. } if status == self.0)
    }
}

/// The command register and its two mailboxes. Dropping it stops the card, so it is dropped before
/// any memory that the card has been given.
pub struct Commands {
    pub function: &'static Function,
    /// The toggle bit of the last command, on a card that has one.
    toggle: Option<bool>,
    mailboxes: DmaBuffer,
}

impl Commands {
    /// The DMA memory that this takes.
    pub const BYTES: usize = 2 * MAILBOX_SIZE;

    /// For a card that has just been reset.
    pub fn new(function: &'static Function, toggles: bool) -> Result<Self> {
        let mailboxes = function.dma().zeroed(Self::BYTES, MAILBOX_SIZE)?;
        Ok(Self { function, toggle: toggles.then_some(false), mailboxes })
    }

    /// Runs a command with an immediate `input`, and returns its immediate result.
    pub fn run(&mut self, command: Command, input: u64) -> Result<u64> {
        self.order_with(command, input)?;
        let half = |at| u64::from(self.read_register(CommandRegister::OUTPUT.offset() + at));
        let result = half(0) << 32 | half(4);
        // A card that has gone in the meantime reads as all ones.
        if result as u32 == u32::MAX && !self.function.config().is_present() {
            return Err(self.function.halt());
        }
        self.function.check().map(|()| result)
    }

    /// Runs a command that has no result.
    #[inline(never)]
    pub fn order(&mut self, command: Command) -> Result<()> {
        self.order_with(command, 0)
    }

    /// The same with an immediate `input`, which a staged command ignores.
    pub fn order_with(&mut self, command: Command, input: u64) -> Result<()> {
        self.execute(command, input, 0)
    }

    /// Runs a command that takes `input` in its mailbox.
    pub fn send(&mut self, command: Command, input: &[u8]) -> Result<()> {
        self.stage(input);
        self.order(command.staged())
    }

    /// Runs a command that answers in its mailbox.
    pub fn query<L: Layout>(&mut self, command: Command) -> Result<L> {
        self.fetch(command)?;
        Ok(self.answer(0))
    }

    /// Runs `QUERY_FW`, whose answer is the first thing that the card writes to memory.
    pub fn query_firmware<L: Layout>(&mut self) -> Result<L> {
        step!("asking the firmware for its version");
        let answer: L = self.query(Opcode::QUERY_FW.plain())?;
        if answer.as_ref().iter().all(|&byte| byte == 0) { Err(Error::NoDma) } else { Ok(answer) }
    }

    /// Runs a command that takes something from the card.
    pub fn take_back(&mut self, command: Command) -> Result<()> {
        self.function.let_go(self.order(command))
    }

    /// Fills the input mailbox with `input` and zeros.
    pub fn stage(&mut self, input: &[u8]) {
        // SAFETY: the mailbox has that size, and no command is running.
        unsafe { self.mailboxes.cpu().write_bytes(0, MAILBOX_SIZE) };
        self.put(0, input);
    }

    /// Fills the input mailbox with the last answer.
    pub fn stage_answer(&mut self) {
        // SAFETY: the mailboxes have that size and are apart, and no command is running.
        unsafe { self.mailboxes.cpu().copy_from_nonoverlapping(self.outbox(), MAILBOX_SIZE) };
    }

    /// Changes part of the input mailbox.
    #[inline(never)]
    pub fn put(&mut self, offset: usize, bytes: &[u8]) {
        if offset.saturating_add(bytes.len()) <= MAILBOX_SIZE {
            // SAFETY: the bytes fit, and no command is running.
            unsafe {
                self.mailboxes
                    .cpu()
                    .add(offset)
                    .as_ptr()
                    .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
            };
        }
    }

    /// Runs a command whose answer stays in the output mailbox.
    #[inline(never)]
    pub fn fetch(&mut self, command: Command) -> Result<()> {
        self.fetch_with(command, 0)
    }

    /// The same with an immediate `input`.
    pub fn fetch_with(&mut self, command: Command, input: u64) -> Result<()> {
        // SAFETY: the mailbox has that size, and no command is running.
        unsafe { self.outbox().write_bytes(0, MAILBOX_SIZE) };
        self.execute(command, input, self.mailboxes.bus().offset(MAILBOX_SIZE).0)
    }

    /// A copy of part of the output mailbox. It is zero past the end.
    pub fn answer<L: Layout>(&self, offset: usize) -> L {
        let mut value = L::ZERO;
        self.copy_answer(offset, value.as_mut());
        value
    }

    /// Fills `bytes` from the output mailbox, unless they reach past its end.
    #[inline(never)]
    pub fn copy_answer(&self, offset: usize, bytes: &mut [u8]) {
        if offset.saturating_add(bytes.len()) <= MAILBOX_SIZE {
            // SAFETY: the bytes are inside the mailbox, and no command is running.
            unsafe {
                self.outbox()
                    .add(offset)
                    .as_ptr()
                    .copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len())
            };
        }
    }

    fn outbox(&self) -> NonNull<u8> {
        // SAFETY: the block holds two mailboxes.
        unsafe { self.mailboxes.cpu().add(MAILBOX_SIZE) }
    }

    fn read_register(&self, offset: usize) -> u32 {
        self.function.registers.read32(COMMAND_REGISTER + offset).swap_bytes()
    }

    fn execute(&mut self, command: Command, input: u64, output: u64) -> Result<()> {
        let input = if command.is_staged { self.mailboxes.bus().0 } else { input };
        let name = command.opcode.label();
        self.function.check()?;
        self.await_idle(name)?;
        self.toggle = self.toggle.map(|last| !last);
        let register = CommandRegister::ZERO
            .with(CommandRegister::INPUT, input)
            .with(CommandRegister::INPUT_MODIFIER, command.number)
            .with(CommandRegister::OUTPUT, output)
            .with(CommandRegister::TOKEN, POLL_TOKEN)
            .with(CommandRegister::GO, true)
            .with(CommandRegister::TOGGLE, self.toggle == Some(true))
            .with(CommandRegister::OP_MODIFIER, command.variant)
            .with(CommandRegister::OPCODE, command.opcode);
        for (at, &word) in (COMMAND_REGISTER..).step_by(4).zip(register.0.as_chunks().0) {
            // The last word starts the command, and must not pass the mailbox or the other words.
            if at == COMMAND_REGISTER + CommandRegister::GO.offset() {
                barrier::before_handover();
            }
            // SAFETY: whoever puts an address in a command keeps that memory for the card.
            unsafe { self.function.registers.write32(at, u32::from_le_bytes(word)) };
        }
        let status = self.await_idle(name)?;
        barrier::after_ownership();
        // Another thread may have stopped the card, and with it the write to the mailbox.
        self.function.running()?;
        match status {
            Status::OK => Ok(()),
            status => self.function.check().and(Err(status.refusal(name))),
        }
    }

    /// Waits until the last command has ended, and returns how it did.
    fn await_idle(&self, name: &'static str) -> Result<Status> {
        let (function, at) = (self.function, CommandRegister::GO.offset());
        let deadline = Deadline::after(function.clock(), TIMEOUT);
        let mut pause = FIRST_PAUSE;
        loop {
            let left = deadline.remaining(name);
            let word = self.read_register(at);
            // All ones look like a command that runs. A card may give them for a while after a
            // reset, and Linux's `cmd_pending` waits on.
            if word == u32::MAX && !function.config().is_present() {
                return Err(function.halt());
            }
            let mut register = CommandRegister::ZERO;
            register.0[at..].copy_from_slice(&word.to_be_bytes());
            let toggled =
                self.toggle.is_none_or(|last| last == register.get(CommandRegister::TOGGLE));
            if toggled && !register.get(CommandRegister::GO) {
                return Ok(register.get(CommandRegister::STATUS));
            }
            function.check()?;
            let left = left.inspect_err(|_| _ = function.halt());
            let left =
                left.map_err(|error| if word == u32::MAX { Error::NoRegisters } else { error })?;
            function.clock().pause(pause.min(left));
            pause = LONGEST_PAUSE.min(pause.saturating_add(pause / 4));
        }
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        // If the card will not stop, `Function` leaks all that it was given.
        _ = self.function.release(false);
    }
}
