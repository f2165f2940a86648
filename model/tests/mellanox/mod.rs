//! What the test drivers of mlx4 and mthca share: registers, commands, and mischief.

#[path = "../machine/mod.rs"]
mod machine;

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use bareverbs::hal::Platform;
use bareverbs::mlx4::layout::*;
use bareverbs_model::{Card, Command, HostOptions};
use fastrand::Rng;
pub use machine::*;

pub struct Driver<S> {
    machine: Machine,
    toggle: bool,
    /// What the family's driver keeps.
    pub own: S,
}

impl<S> Deref for Driver<S> {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

impl<S> DerefMut for Driver<S> {
    fn deref_mut(&mut self) -> &mut Machine {
        &mut self.machine
    }
}

impl<S> Driver<S> {
    pub fn new(card: &Card, options: HostOptions, own: S) -> Self {
        Self { machine: Machine::new(card, options), toggle: false, own }
    }

    pub fn read_register(&self, offset: usize) -> u32 {
        self.host.bar(REGISTER_BAR).unwrap().read32(offset).swap_bytes()
    }

    /// Stores to a BAR, in words of eight bytes where they fit.
    pub fn store(&self, bar: u8, offset: usize, bytes: impl AsRef<[u8]>) {
        let bar = self.host.bar(bar).unwrap();
        for (at, word) in (offset..).step_by(8).zip(bytes.as_ref().chunks(8)) {
            // SAFETY: the card can reach nothing but the block.
            unsafe {
                match word.try_into() {
                    Ok(long) => bar.write64(at, u64::from_le_bytes(long)),
                    Err(_) => bar.write32(at, u32::from_le_bytes(word.try_into().unwrap())),
                }
            }
        }
    }

    /// A command with both mailboxes.
    pub fn call(&self, opcode: Opcode, modifier: u32) -> CommandRegister {
        use CommandRegister as R;
        let call = R::ZERO.with(R::OPCODE, opcode).with(R::INPUT_MODIFIER, modifier);
        call.with(R::INPUT, self.inbox).with(R::OUTPUT, self.outbox)
    }

    pub fn start(&mut self, call: CommandRegister) {
        self.toggle = !self.toggle;
        let call = call.with(CommandRegister::GO, true).with(CommandRegister::TOGGLE, self.toggle);
        for (offset, word) in (COMMAND_REGISTER..).step_by(4).zip(call.0.chunks(4)) {
            self.store(REGISTER_BAR, offset, word);
        }
    }

    /// The command's status, unless it is still running after a wait.
    pub fn finish(&self) -> Option<Status> {
        self.sleep(Duration::from_micros(1));
        let (offset, mut call) = (CommandRegister::GO.offset(), CommandRegister::ZERO);
        let word = self.read_register(COMMAND_REGISTER + offset);
        call.0[offset..].copy_from_slice(&word.to_be_bytes());
        (!call.get(CommandRegister::GO)).then(|| call.get(CommandRegister::STATUS))
    }

    pub fn run(&mut self, call: CommandRegister) -> Status {
        self.start(call);
        self.finish().expect("the command ends")
    }

    pub fn command(&mut self, opcode: Opcode, modifier: u32, inbox: impl AsRef<[u8]>) -> Status {
        self.write(self.inbox, inbox);
        self.run(self.call(opcode, modifier))
    }

    #[track_caller]
    pub fn must(&mut self, opcode: Opcode, modifier: u32, inbox: impl AsRef<[u8]>) {
        let status = self.command(opcode, modifier, inbox);
        assert_eq!((status, self.card.take_violations()), (Status::OK, vec![]), "{opcode:?}");
    }

    pub fn record(&mut self, icm_address: u64, size: usize) -> MapRecord {
        MapRecord::ZERO
            .with(MapRecord::ICM_ADDRESS, icm_address)
            .with(MapRecord::BUS_PAGE, self.allocate(size) >> ICM_PAGE_SHIFT)
            .with(MapRecord::LOG_PAGES, (size / PAGE).ilog2() as u8)
    }

    /// Asks a management agent of port 1, and returns the response.
    pub fn ask(&mut self, class: u8, attribute: u16) -> Vec<u8> {
        let mut mad = [0; MAD_SIZE];
        mad[..4].copy_from_slice(&[1, class, 1, 1]);
        mad[16..18].copy_from_slice(&attribute.to_be_bytes());
        self.must(Opcode::MAD_IFC, 1, mad);
        self.read(self.outbox, MAD_SIZE)
    }
}

/// Repeats a command that once worked, or its mailbox under another opcode, slightly changed.
pub fn command<S>(random: &mut Rng, driver: &mut Driver<S>, log: &[Command]) {
    use CommandRegister as R;
    let mut old = log[random.usize(..log.len())].clone();
    mutate(random, &mut old.inbox);
    driver.write(driver.inbox, &old.inbox);
    let opcode = match random.u8(..8) {
        0 | 1 => random.u16(Opcode::QUERY_HCA.0..=Opcode::ARM_SRQ.0),
        2 => random.u16(Opcode::RUN_FW.0..=Opcode::MAP_FA.0),
        _ => old.opcode,
    };
    let mut call = driver
        .call(Opcode(opcode), old.input_modifier + random.u32(..3))
        .with(R::INPUT, old.input)
        .with(R::OP_MODIFIER, random.u8(..12).saturating_sub(8))
        .with(R::EVENT, random.bool());
    if random.u8(..4) == 0 {
        mutate(random, &mut call.0[..R::OUTPUT.offset()]);
    }
    driver.start(call);
    driver.finish();
}
