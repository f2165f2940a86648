//! A warm restart: the last driver never closed the card, which still runs on its memory.

use std::mem;

use bareverbs::hal::Platform;
use bareverbs::{Cq, Exposed, QueuePair, Status};

use super::plain::PlainHost;
use super::*;

const COMMAND: u16 = 4;
const BUS_MASTER: u32 = 1 << 2;

/// A card that was left running, with a peer that may write its memory.
struct Crashed {
    card: Card,
    machine: PlainHost,
    target: &'static Exposed,
    peer: (QueuePair, Cq),
}

impl Crashed {
    fn new(model: Model) -> Result<Self, Error> {
        let card = plug(model);
        // SAFETY: each test has one thread, and a forgotten driver never touches the card again.
        let machine = unsafe { PlainHost::new(card.host().unwrap()) };
        let devices = [
            Device::open_with(machine.clone(), &Profile::small())?,
            open(&card.fabric().add(model).unwrap()),
        ];
        let [old, peer] = devices.map(|device| {
            device.wait_until_active(1, PATIENCE)?;
            let (pd, cq) = (device.create_pd()?, device.create_cq(32)?);
            Ok::<_, Error>((pd.create_qp(&cq, &cq, QpConfig::reliable().inline_bytes(8))?, cq, pd))
        });
        let (old, (qp, cq, _)) = (old?, peer?);
        old.0.connect(&qp.endpoint()?)?;
        qp.connect(&old.0.endpoint()?)?;
        let target = Box::leak(Box::new(old.2.expose(4, Access::REMOTE_WRITE)?));
        mem::forget(old);
        Ok(Self { card, machine, target, peer: (qp, cq) })
    }

    fn is_bus_master(&self) -> bool {
        self.machine.config().read32(COMMAND) & BUS_MASTER != 0
    }

    #[track_caller]
    fn assert_out_of_reach(&mut self) {
        let ((qp, cq), mut bytes) = (&mut self.peer, [0; 4]);
        qp.post_send(Request::write(b"late", self.target.remote())).unwrap();
        assert_ne!(cq.wait(Duration::from_secs(600)).unwrap().status(), Status::Success);
        self.target.read(0, &mut bytes).unwrap();
        assert_ne!(&bytes, b"late");
        assert_eq!(self.card.take_violations(), []);
    }
}

#[test]
fn a_card_that_was_left_running_opens_and_forgets_its_old_memory() {
    for &model in Model::ALL {
        let mut crashed = Crashed::new(model).unwrap();
        let device = Device::open_with(crashed.machine.clone(), &Profile::small()).unwrap();
        loop_back(&device, 1, 2).unwrap();
        crashed.assert_out_of_reach();
    }
}

#[test]
fn a_card_that_was_left_running_is_stopped_by_an_open_that_fails_however_early() {
    for &model in Model::ALL {
        for (step, measures) in (1..6).map(|step| (step, false)).chain([(1, true), (2, true)]) {
            let mut crashed = Crashed::new(model).unwrap();
            crashed.card.inject(Fault::Allocation, When::Nth(step));
            let (mut machine, profile) = (crashed.machine.clone(), Profile::small());
            let error = match measures {
                true => profile.memory(&mut machine).err(),
                false => Device::open_with(machine, &profile).err(),
            };
            assert!(error.is_some() && !crashed.is_bus_master(), "{model:?}, {step}: {error:?}");
            crashed.assert_out_of_reach();
        }
    }
}
