//! An input, and the run that it stands for.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use arbitrary::{Arbitrary, Unstructured};
use bareverbs::hal::Interrupt;
use bareverbs::{Device, Error, Profile};
use bareverbs_model::wire::LinkLayer;
use bareverbs_model::{CardSpec, Fabric, Model};

use crate::machine::{LARGEST_PAGE, Machine};
use crate::scene::{Call, Scene};
use crate::tamper::{Change, Tamper, Victim};
use crate::traffic::Burst;

/// Prints each step and its outcome.
const VERBOSE: &str = "BAREVERBS_FUZZ_VERBOSE";
const MOST_STEPS: usize = 64;
const MOST_PACKETS: usize = 64;
/// About how many accesses to memory a bring-up makes, and how many one step does.
const BRING_UP_ACCESSES: u16 = 64;
const STEP_ACCESSES: u16 = 8;

/// What an input starts with. Steps fill the rest.
#[derive(Debug, Arbitrary)]
pub struct Input {
    model: u8,
    /// Each bit turns on an option.
    options: u8,
    /// Most bring-ups are left alone, so that most inputs get further.
    spoil_bring_up: u8,
    tampers: [Tamper; 2],
}

#[derive(Debug, Arbitrary)]
enum Step {
    Call(Call),
    SpoiledCall(Tamper, Call),
    Burst(Burst),
    SpoiledBurst(Tamper, Burst),
    Tamper(Tamper),
    Stray(Stray),
}

/// An access that nothing has asked for.
#[derive(Debug, Arbitrary)]
enum Stray {
    Scribble {
        block: u8,
        change: Change,
    },
    Repeat {
        which: u8,
        further: i8,
        change: Change,
    },
    /// One that has been on the wire, changed and cut.
    Packet {
        which: u8,
        changes: [Change; 2],
        cut: u8,
    },
    Register {
        bar: u8,
        offset: u32,
        near: u8,
        write: Option<[u8; 8]>,
    },
    Cable(bool),
    Hold(bool),
    Pause {
        log_micros: u8,
    },
}

/// The cards. The first is the one that is tampered with, and may be the only one.
struct Bench {
    victim: Victim,
    fabric: Fabric,
    machines: Vec<Machine>,
    /// Without their checksums.
    packets: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Input {
    /// Runs an input, and returns how many requests succeeded and how many accesses were changed.
    pub fn run(bytes: &[u8], victim: Victim) -> (u32, u32) {
        let mut rest = Unstructured::new(bytes);
        let Ok(input) = Self::arbitrary(&mut rest) else { return (0, 0) };
        let verbose = std::env::var_os(VERBOSE).is_some();
        let bench = input.bench(victim);
        let struck = || bench.machines[0].state().tampers.struck;
        if verbose {
            eprintln!("{}: {input:?}", bench.machines[0].card.model());
        }

        let (mut succeeded, mut may_leak) = (0, false);
        match input.open(&bench).and_then(Scene::new) {
            Ok(mut scene) => {
                for _ in 0..MOST_STEPS {
                    let Some(Ok(step)) = (!rest.is_empty()).then(|| rest.arbitrary()) else {
                        break;
                    };
                    let shown = verbose.then(|| eprint!("{step:?}"));
                    let outcome = bench.take(step, &mut scene);
                    shown.inspect(|()| eprintln!(": {outcome:?}"));
                }
                bench.fabric.hold(false);
                succeeded = scene.succeeded();
                // A driver leaks what a card refuses to give back. It says so only for a `close`.
                let before = struck();
                may_leak = !scene.close() || struck() != before;
            }
            Err(error) => {
                verbose.then(|| eprintln!("{error}"));
                assert_ne!(struck(), 0, "nothing was changed, but: {error}");
                may_leak |= error == Error::Unstoppable || struck() > 1;
            }
        }
        let is_clean = bench.machines.iter().all(|machine| machine.state().is_empty());
        assert!(is_clean || victim == Victim::Card || may_leak && struck() != 0, "a leak");
        (succeeded, struck())
    }

    fn option(&self, bit: u8) -> bool {
        self.options >> bit & 1 != 0
    }

    fn bench(&self, victim: Victim) -> Bench {
        let spec = CardSpec::new(Model::ALL[usize::from(self.model) % Model::ALL.len()]);
        let spec = spec.large_entries(self.option(0)).firmware_pages(2).command_log(0);
        let fabric = Fabric::new();
        let machine = |_| Machine::new(fabric.add(spec).expect("the card can be built"), victim);
        let machines: Vec<_> = (0..=u8::from(self.option(1))).map(machine).collect();
        let spoiled = usize::from(self.spoil_bring_up.saturating_sub(191).div_ceil(48));
        for &tamper in &self.tampers[..spoiled] {
            machines[0].state().tampers.arm(tamper, BRING_UP_ACCESSES);
        }
        let packets = Arc::new(Mutex::new(Vec::new()));
        if victim == Victim::Card {
            let packets = packets.clone();
            fabric.set_tap(move |packet| {
                let checksums = if packet.layer == LinkLayer::InfiniBand { 6 } else { 4 };
                let mut packets = packets.lock().expect("there is one thread");
                packets.truncate(MOST_PACKETS - 1);
                packets.insert(
                    0,
                    packet.bytes[..packet.bytes.len().saturating_sub(checksums)].to_vec(),
                );
            });
        }
        Bench { victim, fabric, machines, packets }
    }

    fn open(&self, bench: &Bench) -> bareverbs::Result<[Device; 2]> {
        let interrupt = if self.option(2) { Interrupt::Pin } else { Interrupt::None };
        let page_size = if self.option(3) && self.option(4) { LARGEST_PAGE } else { 4096 };
        let ipv4 = |index| self.option(5).then(|| [192, 0, 2, index].into());
        let mut devices = Vec::new();
        for (machine, index) in bench.machines.iter().zip(1..) {
            // SAFETY: every handle is dropped before the bench, and each machine is opened once.
            let platform = unsafe { machine.platform(interrupt, page_size) };
            let profile = Profile::small().qps(16).srqs(4).regions(64).ipv4(ipv4(index));
            let device = Device::open_with(platform, &profile)?;
            device.wait_until_active(1, Duration::from_secs(5))?;
            devices.push(device);
        }
        Ok([devices[0].clone(), devices[devices.len() - 1].clone()])
    }
}

impl Bench {
    fn take(&self, step: Step, scene: &mut Scene) -> bareverbs::Result<()> {
        if let Step::Tamper(it) | Step::SpoiledCall(it, _) | Step::SpoiledBurst(it, _) = step {
            self.machines[0].state().tampers.arm(it, STEP_ACCESSES);
        }
        match step {
            Step::Call(call) | Step::SpoiledCall(_, call) => return scene.call(call),
            Step::Burst(burst) | Step::SpoiledBurst(_, burst) => return scene.burst(burst),
            Step::Tamper(_) => {}
            Step::Stray(stray) => self.stray(stray),
        }
        Ok(())
    }

    fn stray(&self, stray: Stray) {
        let (machine, peer) = (&self.machines[0], &self.machines[self.machines.len() - 1]);
        match (stray, self.victim) {
            (Stray::Scribble { block, change }, _) => machine.state().scribble(block % 32, change),
            (Stray::Repeat { which, further, change }, Victim::Driver) => {
                machine.state().repeat_card(which, further.cast_unsigned(), change);
            }
            (Stray::Repeat { which, further, change }, Victim::Card) => {
                machine.repeat_driver(which, further / 16, change);
            }
            (Stray::Packet { which, changes, cut }, Victim::Card) => {
                let packets = self.packets.lock().expect("there is one thread");
                let packet = packets.iter().cycle().nth(usize::from(which) % MOST_PACKETS).cloned();
                drop(packets);
                let Some(mut packet) = packet else { return };
                let headers = packet.len().min(128);
                changes[..=usize::from(cut & 1)]
                    .iter()
                    .for_each(|it| it.apply(&mut packet[..headers]));
                packet.truncate(packet.len().saturating_sub(cut.saturating_sub(192).into()));
                peer.card.send_packet(1, &packet).expect("it has that port");
            }
            (Stray::Register { bar, offset, near, write }, Victim::Card) => {
                // Registers crowd at round offsets.
                let offset = u64::from(offset >> (near % 32)) & !3;
                let len = 4 << (near >> 7);
                match (bar % 4, write) {
                    (3, Some(bytes)) => machine.slot.config_write(offset, &bytes[..len]),
                    (3, None) => machine.slot.config_read(offset, &mut [0; 8][..len]),
                    (bar, Some(bytes)) => machine.slot.bar_write(2 * bar, offset, &bytes[..len]),
                    (bar, None) => machine.slot.bar_read(2 * bar, offset, &mut [0; 8][..len]),
                }
            }
            (Stray::Packet { .. } | Stray::Register { .. }, Victim::Driver) => {}
            (Stray::Cable(plugged), _) => {
                machine.card.set_cable(1, plugged).expect("it has that port")
            }
            (Stray::Hold(held), _) => self.fabric.hold(held),
            (Stray::Pause { log_micros }, _) => {
                let pause = Duration::from_micros(1 << (log_micros % 22));
                self.fabric.advance_to(self.fabric.now() + pause);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_inputs_move_data_and_change_accesses_on_every_card() {
        let mut random = fastrand::Rng::with_seed(1);
        for (model, victim) in
            (0..Model::ALL.len()).flat_map(|it| [(it, Victim::Driver), (it, Victim::Card)])
        {
            let runs = [(); 4].map(|()| {
                let mut bytes = [model as u8; 600];
                random.fill(&mut bytes[1..]);
                Input::run(&bytes, victim)
            });
            let is_deep = |&(succeeded, struck): &(u32, u32)| succeeded != 0 && struck != 0;
            assert!(runs.iter().any(is_deep), "{model} {victim:?}: {runs:?}");
        }
    }
}
