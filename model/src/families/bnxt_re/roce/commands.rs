//! The command queue, and which part of the card carries out each command.

use bareverbs::layout::Layout;

use alloc::vec::Vec;

use bareverbs::Qpn;

use crate::families::bnxt_re::layout::*;
use crate::families::bnxt_re::notifications::Entry;
use crate::families::bnxt_re::pages::{Description, MIN_SHIFT, Pages};
use crate::families::bnxt_re::ring::Ring;
use crate::families::bnxt_re::{Card, Chip, Outcome, Refusal, limits};
use crate::function::{Function, require, violation};
use crate::{Command, Rule};

/// In the command log and in faults, this bit tells a command's opcode from a request's.
const COMMAND_BIT: u16 = 0x8000;

pub(in crate::families::bnxt_re) struct CommandQueue {
    /// The registers.
    pub(in crate::families::bnxt_re) setup: CommandQueueSetup,
    /// The slots, and the ring that gets the events.
    started: Option<(Ring, u32)>,
    /// A command that has been read, and the status that an injected fault has chosen for it.
    fetched: Option<(Vec<u8>, Option<u8>)>,
}

impl Default for CommandQueue {
    fn default() -> Self {
        Self { setup: CommandQueueSetup::ZERO, started: None, fetched: None }
    }
}

impl CommandQueue {
    pub(in crate::families::bnxt_re) fn is_waiting(&self) -> bool {
        self.fetched.is_some() || self.started.as_ref().is_some_and(|(ring, _)| ring.waiting() > 0)
    }

    pub(in crate::families::bnxt_re) fn event_ring(&self) -> Option<u32> {
        self.started.as_ref().map(|&(_, events)| events)
    }
}

/// Reads the next command, without its wrapper. A wrong size takes all waiting slots with it.
fn fetch(function: &mut Function, ring: &mut Ring) -> Result<Vec<u8>, Rule> {
    let (waiting, start) = (ring.waiting(), ring.consumed);
    ring.consumed = ring.produced;
    let first: CommandHeader = ring.load(function, start)?;
    let wrapper = CommandWrapper(first.0);
    let (skipped, slots) = match wrapper.get(CommandWrapper::SIGNATURE) {
        WRAPPER_SIGNATURE => (1, wrapper.get(CommandWrapper::SIZE_SLOTS).into()),
        _ => (0, first.get(CommandHeader::SIZE_SLOTS).into()),
    };
    let fits = (skipped + 1..=waiting).contains(&slots);
    require!(function, fits, CommandProtocol, "a command of {slots} slots, with {waiting} waiting");
    ring.consumed = start + slots;
    let mut command = Vec::new();
    for slot in skipped..slots {
        command.extend(ring.load::<CommandHeader>(function, start + slot)?.0);
    }
    Ok(command)
}

/// The answer to QUERY_ROCE_CC: congestion control is off, since the fabric has no congestion. Its
/// parts are those of Linux's `bnxt_qplib_tlv_query_rcc_sb`.
fn congestion_settings() -> Vec<u8> {
    const SETTINGS: usize = 32;
    const EXTENSION: usize = 88;
    let size = (CommandWrapper::SIZE + SETTINGS + EXTENSION).next_multiple_of(SLOT_SIZE);
    let wrapper = CommandWrapper::ZERO
        .with(CommandWrapper::SIGNATURE, WRAPPER_SIGNATURE)
        .with(CommandWrapper::LENGTH, SETTINGS as u16)
        .with(CommandWrapper::SIZE_SLOTS, (size / SLOT_SIZE) as u8);
    let mut answer = wrapper.0.to_vec();
    answer.resize(size, 0);
    answer
}

fn status_of(refusal: Refusal) -> CommandStatus {
    match refusal {
        Refusal::Mistake(Rule::CommandOrder) => CommandStatus::INVALID_COMMAND,
        Refusal::Mistake(Rule::UnknownCommand) | Refusal::Unsupported => {
            CommandStatus::NOT_IMPLEMENTED
        }
        Refusal::Mistake(Rule::DmaUnmapped | Rule::DmaReadOnly | Rule::BusMasterOff) => {
            CommandStatus::HARDWARE_ERROR
        }
        Refusal::Mistake(Rule::ObjectInUse) | Refusal::Failed => CommandStatus::FAILED,
        Refusal::Mistake(_) => CommandStatus::INVALID_PARAMETER,
        Refusal::NoResources => CommandStatus::NO_RESOURCES,
        Refusal::Injected(status) => CommandStatus(status),
    }
}

impl Chip {
    pub(in crate::families::bnxt_re) fn trigger_commands(&mut self) -> Result<(), Rule> {
        use CommandQueueSetup as S;
        let (function, queue) = (&mut self.function, &mut self.state.commands);
        let (setup, producer) = (queue.setup, queue.setup.get(S::PRODUCER));
        if producer.get(CommandProducer::FIRST) {
            let (slots, events) = (setup.get(S::SLOTS), setup.get(S::EVENT_RING).into());
            require!(function, slots.is_power_of_two(), BadParameter, "{slots} command slots");
            self.state.notifications.check(function, events)?;
            let (address, levels) = (setup.get(S::ADDRESS), setup.get(S::LEVELS));
            let place = Description { address, levels, shift: MIN_SHIFT, list_shift: MIN_SHIFT };
            let listed = Pages::new(function, place, 0)?;
            let pages = if levels == 0 { Pages::contiguous(address) } else { listed };
            queue.started = Some((Ring::new(pages, slots.into(), SLOT_SIZE), events));
        }
        let Some((ring, _)) = &mut queue.started else {
            return Err(violation!(
                function,
                CommandProtocol,
                "the first command is not marked so"
            ));
        };
        let added = producer.get(CommandProducer::SLOTS).wrapping_sub(ring.produced as u16);
        let fits = u64::from(added) <= ring.room();
        require!(function, fits, BadIndex, "{added} more command slots do not fit");
        ring.produced += u64::from(added);
        Ok(())
    }

    pub(in crate::families::bnxt_re) fn post_command_event(&mut self, event: Entry) {
        if let Some(ring) = self.state.commands.event_ring() {
            self.state.notifications.post(&mut self.function, ring, event);
        }
    }

    /// Writes as much of a query's answer as the driver has room for.
    fn answer(&mut self, header: CommandHeader, mut answer: Vec<u8>) -> Outcome<Vec<u8>> {
        let (opcode, slots) =
            (header.get(CommandHeader::OPCODE), header.get(CommandHeader::ANSWER_SLOTS));
        require!(self.function, slots > 0, BadParameter, "{opcode:?} has no room for its answer");
        answer.truncate(usize::from(slots) * SLOT_SIZE);
        let start = AnswerHeader::ZERO
            .with(AnswerHeader::OPCODE, opcode)
            .with(AnswerHeader::COOKIE, header.get(CommandHeader::COOKIE))
            .with(AnswerHeader::SIZE_SLOTS, answer.len().div_ceil(SLOT_SIZE) as u8);
        let is_wrapped = opcode == Opcode::QUERY_ROCE_CC;
        if let Some(slot) = answer.chunks_mut(SLOT_SIZE).nth(is_wrapped.into()) {
            slot[..AnswerHeader::SIZE].copy_from_slice(&start.0);
        }
        self.function.write(header.get(CommandHeader::ANSWER_ADDRESS), &answer)?;
        Ok(answer)
    }
}

impl Card {
    /// Carries out the oldest waiting command, and tells whether there was one.
    pub(in crate::families::bnxt_re) fn run_command(&mut self) -> bool {
        let (function, queue) = (&mut self.chip.function, &mut self.chip.state.commands);
        if function.faults.hanging || !queue.is_waiting() {
            return false;
        }
        if let (None, Some((ring, _))) = (&queue.fetched, &mut queue.started) {
            queue.fetched = fetch(function, ring).ok().map(|command| {
                let opcode = CommandHeader::read_padded(&command).get(CommandHeader::OPCODE);
                (command, function.faults.command(COMMAND_BIT | u16::from(opcode.0)))
            });
        }
        let Some((command, injected)) = queue.fetched.take_if(|_| !function.faults.hanging) else {
            return true;
        };
        let (header, mut answer) = (CommandHeader::read_padded(&command), Vec::new());
        let opcode = header.get(CommandHeader::OPCODE);
        let outcome = match injected {
            Some(status) => Err(Refusal::Injected(status)),
            None => self.execute(header, &command, &mut answer),
        };
        // What a command has caused is in memory before the driver hears that it has ended.
        self.settle();
        let status = outcome.map_or_else(status_of, |_| CommandStatus::OK);
        let event = (outcome.unwrap_or(CommandEvent::ZERO))
            .with(CommandEvent::KIND, EntryKind::COMMAND)
            .with(CommandEvent::OPCODE, opcode)
            .with(CommandEvent::COOKIE, header.get(CommandHeader::COOKIE))
            .with(CommandEvent::STATUS, status);
        self.chip.post_command_event(event.0);
        self.chip.function.log.command(Command {
            opcode: COMMAND_BIT | u16::from(opcode.0),
            name: opcode.name(),
            inbox: command,
            output: event.get(CommandEvent::ID).into(),
            outbox: answer,
            status: status.0,
            ..Command::default()
        });
        true
    }

    fn execute(
        &mut self,
        header: CommandHeader,
        command: &[u8],
        answer: &mut Vec<u8>,
    ) -> Outcome<CommandEvent> {
        use {CommandEvent as E, Opcode as O};
        let (opcode, id) =
            (header.get(CommandHeader::OPCODE), IdCommand::read_padded(command).get(IdCommand::ID));
        let in_order = self.chip.state.roce.is_running()
            || [O::QUERY_FUNC, O::QUERY_VERSION, O::INITIALIZE_FW].contains(&opcode);
        require!(self.chip.function, in_order, CommandOrder, "{opcode:?} before INITIALIZE_FW");
        let found = match opcode {
            O::QUERY_FUNC => self.chip.roce_limits().0.to_vec(),
            O::QUERY_QP => self.query_qp(Qpn(id))?.0.to_vec(),
            O::QUERY_SRQ => self.chip.query_srq(id)?.0.to_vec(),
            O::QUERY_ROCE_STATS => {
                self.write_statistics();
                self.chip.state.roce.errors.0.to_vec()
            }
            O::QUERY_ROCE_CC => congestion_settings(),
            O::QUERY_VERSION => return Ok(E::ZERO.with(E::FIRMWARE, limits::FIRMWARE_VERSION)),
            O::DESTROY_CQ => {
                return Ok(E::ZERO
                    .with(E::ID, id)
                    .with(E::NOTIFICATIONS, self.chip.destroy_cq(id)?));
            }
            _ => return Ok(E::ZERO.with(E::ID, self.change(opcode, command, id)?)),
        };
        *answer = self.chip.answer(header, found)?;
        Ok(E::ZERO.with(E::ID, answer.len() as u32))
    }

    /// Carries out a command that is no query, and returns its object's number.
    fn change(&mut self, opcode: Opcode, command: &[u8], id: u32) -> Outcome<u32> {
        use Opcode as O;
        let chip = &mut self.chip;
        match opcode {
            O::INITIALIZE_FW => chip.initialize(Layout::read_padded(command)).map(|()| 0),
            O::DEINITIALIZE_FW => self.deinitialize().map(|()| 0),
            O::CREATE_QP => self.create_qp(&Layout::read_padded(command)),
            O::MODIFY_QP => self.modify_qp(&Layout::read_padded(command)),
            O::DESTROY_QP => self.destroy_qp(Qpn(id)).map(|()| id),
            O::CREATE_SRQ => chip.create_srq(Layout::read_padded(command)),
            O::DESTROY_SRQ => chip.destroy_srq(id).map(|()| id),
            O::CREATE_CQ => chip.create_cq(Layout::read_padded(command)),
            O::RESIZE_CQ => chip.resize_cq(Layout::read_padded(command)).map(|()| id),
            O::ALLOCATE_MRW => chip.allocate_key(Layout::read_padded(command)),
            O::DEALLOCATE_KEY => chip.deallocate_key(Layout::read_padded(command)),
            O::REGISTER_MR => chip.register_region(Layout::read_padded(command)),
            O::DEREGISTER_MR => chip.deregister_region(id).map(|()| id),
            O::ADD_GID => self.add_gid(Layout::read_padded(command)),
            O::MODIFY_GID => self.modify_gid(Layout::read_padded(command)),
            O::DELETE_GID => self.delete_gid(id).map(|()| id),
            O::CREATE_AH => chip.create_ah(Layout::read_padded(command)),
            O::DESTROY_AH => chip.destroy_ah(id).map(|()| id),
            // The fabric has no congestion to control, and the card no virtual functions.
            O::MODIFY_ROCE_CC | O::SET_FUNC_RESOURCES => Ok(0),
            _ => Err(violation!(chip.function, UnknownCommand, "{opcode:?}").into()),
        }
    }
}
