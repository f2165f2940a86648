//! Finds the commands of mlx4 and mthca in the accesses to their command register.

use super::layout::{COMMAND_REGISTER, CommandRegister as R, MAILBOX_SIZE, Opcode};
use crate::trace::recorder::{Scene, Watcher, shadow};
use crate::trace::{Channel, Event};

/// `TOGGLES` says whether the command register has a toggle bit.
#[derive(Default)]
pub struct CommandWatcher<const TOGGLES: bool> {
    /// What has been written.
    register: R,
    running: Option<R>,
}

impl<const TOGGLES: bool> Watcher for CommandWatcher<TOGGLES> {
    fn command_name(channel: Channel, opcode: u16) -> Option<&'static str> {
        Opcode(opcode).name().filter(|_| channel == Channel::Register)
    }

    fn write(&mut self, scene: &mut Scene<'_>, offset: u64, data: &[u8]) {
        if shadow(&mut self.register.0, COMMAND_REGISTER, offset, data) && self.register.get(R::GO)
        {
            self.running = Some(self.register);
            start(scene, &self.register);
        }
    }

    /// A command has ended once `GO` reads as clear. One that asked for an event reports its end
    /// there instead. A card that has gone reads as all ones, so its command never ends.
    fn read(&mut self, scene: &mut Scene<'_>, offset: u64, data: &[u8]) {
        let mut seen = R::ZERO;
        if shadow(&mut seen.0, COMMAND_REGISTER, offset, data)
            && let Some(command) = self.running.filter(|command| !command.get(R::EVENT))
            && !seen.get(R::GO)
            && (!TOGGLES || seen.get(R::TOGGLE) == command.get(R::TOGGLE))
        {
            self.running = None;
            end(scene, &command, seen.get(R::STATUS).0);
        }
    }
}

#[inline(never)]
fn end(scene: &mut Scene<'_>, command: &R, status: u8) {
    let (address, room) =
        (if status == 0 { command.get(R::OUTPUT) } else { 0 }, &mut [0; MAILBOX_SIZE]);
    let (opcode, mailbox) = (command.get(R::OPCODE).0, scene.mailbox(address, room));
    let (channel, status) = (Channel::Register, status.into());
    (scene.emit)(Event::Reply { channel, opcode, status, message: &[], mailbox });
}

/// Not inlined, so that other accesses do not pay for a mailbox on the stack.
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
