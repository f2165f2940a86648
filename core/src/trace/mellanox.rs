//! Finds the commands of mlx4 and mthca in the accesses to their command register.

use super::recorder::{Scene, shadow};
use super::{Channel, Event};
use crate::families::hcr::layout::{COMMAND_REGISTER, CommandRegister as R, MAILBOX_SIZE, Opcode};

#[derive(Debug)]
pub(super) struct Watcher {
    /// What has been written.
    register: R,
    running: Option<R>,
    toggles: bool,
}

impl Watcher {
    pub const fn new(toggles: bool) -> Self {
        Self { register: R::ZERO, running: None, toggles }
    }

    pub fn write(&mut self, scene: &mut Scene<'_>, offset: u64, data: &[u8]) {
        if shadow(&mut self.register.0, COMMAND_REGISTER, offset, data) && self.register.get(R::GO)
        {
            self.running = Some(self.register);
            start(scene, &self.register);
        }
    }

    /// A command that asked for an event does not report here, and a card that has gone reads as
    /// all ones, which is a command that still runs.
    pub fn read(&mut self, scene: &mut Scene<'_>, offset: u64, data: &[u8]) {
        let mut seen = R::ZERO;
        if shadow(&mut seen.0, COMMAND_REGISTER, offset, data)
            && let Some(command) = self.running.filter(|command| !command.get(R::EVENT))
            && !seen.get(R::GO)
            && (!self.toggles || seen.get(R::TOGGLE) == command.get(R::TOGGLE))
        {
            self.end(scene, seen.get(R::STATUS).0);
        }
    }

    #[inline(never)]
    fn end(&mut self, scene: &mut Scene<'_>, status: u8) {
        let Some(command) = self.running.take() else { return };
        let (address, room) =
            (if status == 0 { command.get(R::OUTPUT) } else { 0 }, &mut [0; MAILBOX_SIZE]);
        let (opcode, mailbox) = (command.get(R::OPCODE).0, scene.mailbox(address, room));
        let (channel, status) = (Channel::Register, status.into());
        (scene.emit)(Event::Reply { channel, opcode, status, message: &[], mailbox });
    }
}

/// It is a call, so that only a command takes a mailbox's room on the stack.
#[inline(never)]
fn start(scene: &mut Scene<'_>, command: &R) {
    use Opcode as O;
    let opcode = command.get(R::OPCODE);
    let address = match opcode {
        O::SYS_EN | O::MAP_EQ | O::ARM_SRQ | O::SET_ICM_SIZE | O::UNMAP_ICM => 0,
        _ => command.get(R::INPUT),
    };
    let room = &mut [0; MAILBOX_SIZE];
    let (channel, mailbox) = (Channel::Register, scene.mailbox(address, room));
    (scene.emit)(Event::Command { channel, opcode: opcode.0, message: &command.0, mailbox });
}
