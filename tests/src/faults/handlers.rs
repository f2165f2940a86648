//! An interrupt handler that owns CQs, while the main thread is in some other call of the driver.

use std::sync::{Arc, Mutex};

use bareverbs::hal::Interrupt;
use bareverbs_model::Fabric;

use crate::cards::Row;
use crate::harness::prelude::*;

const CQS: usize = 3;

/// The CPU at the far end, with its handler.
struct Cpu {
    watch: Watch,
    cqs: Vec<Cq>,
    /// A handler for INTx masks the line, and the main thread unmasks it between its calls.
    masks: bool,
    is_masked: bool,
    completions: usize,
}

impl Cpu {
    fn handle(&mut self) {
        self.is_masked = self.masks;
        for cq in &mut self.cqs {
            if cq.take_event().unwrap() {
                cq.arm(Notify::Any).unwrap();
                while cq.poll().unwrap().is_some() {
                    self.completions += 1;
                }
            }
        }
    }

    /// Runs the handler if it is due, and tells whether it was.
    fn preempt(&mut self) -> bool {
        let is_due = !self.is_masked && self.watch.takes_interrupt();
        if is_due {
            self.handle();
        }
        is_due
    }

    /// The main thread has left the driver, and idles until the card falls silent.
    fn idle(&mut self) {
        let is_silent = (0..8).any(|_| {
            self.is_masked = false;
            !self.preempt()
        });
        assert!(is_silent, "the card does not stop interrupting");
    }
}

/// Connections whose far CQs are the handler's.
struct Scene {
    cpu: Arc<Mutex<Cpu>>,
    a: End<Safe>,
    b: End<Safe>,
    pairs: Vec<(QueuePair, QueuePair)>,
}

impl Scene {
    /// Runs `body` with MSI-X, and with INTx on a card that has a pin.
    fn each(lab: &Lab, body: impl Fn(&Lab, &mut Self) -> Outcome) -> Outcome {
        let has_pin = Habits::of(&lab.a).has_pin;
        for interrupt in [Interrupt::MsiX].into_iter().chain(has_pin.then_some(Interrupt::Pin)) {
            let row = Row { host: lab.row.host.interrupt(interrupt), loopback: false, ..lab.row };
            Lab::run(row, |lab| body(lab, &mut Self::new(lab, interrupt == Interrupt::Pin)?))?;
        }
        Ok(())
    }

    fn new(lab: &Lab, masks: bool) -> Outcome<Self> {
        let ((a, b), mut cqs, mut pairs) = (lab.pair::<Safe>()?, Vec::new(), Vec::new());
        for _ in 0..CQS {
            let (mut cq, config) = (lab.b.create_cq(4)?, QpConfig::reliable().depth(2));
            let (near, far) =
                (a.another(config)?, b.pd.create_qp(&cq, &cq, config.port(lab.port))?);
            join(&near, &far)?;
            cq.arm(Notify::Any)?;
            cqs.push(cq);
            pairs.push((near, far));
        }
        let mut cpu =
            Cpu { watch: lab.watches[1].clone(), cqs, masks, is_masked: false, completions: 0 };
        cpu.idle();
        Ok(Self { cpu: Arc::new(Mutex::new(cpu)), a, b, pairs })
    }

    /// Has a message for each of the handler's CQs land at each step of `call` in turn. The handler
    /// runs at once if it `preempts`, and otherwise only after the call.
    fn land_in(
        &mut self,
        lab: &Lab,
        preempts: bool,
        mut call: impl FnMut(&mut End<Safe>),
    ) -> Outcome {
        for nth in 0.. {
            lab.fabric.hold(true);
            for (near, far) in &mut self.pairs {
                far.post_recvs(self.b.inboxes(0..1))?;
                near.post_send(self.a.message(0))?;
            }
            let steps = Arc::new(Mutex::new(0));
            let hook = at_step(nth, &steps, lab.fabric.clone(), preempts.then(|| self.cpu.clone()));
            lab.watches[1].meddle(hook, || call(&mut self.b));
            lab.fabric.hold(false);
            let mut cpu = self.cpu.lock().unwrap();
            cpu.idle();
            assert_eq!(
                std::mem::take(&mut cpu.completions),
                CQS,
                "step {nth}, INTx: {}",
                cpu.masks
            );
            for _ in 0..CQS {
                self.a.ok(0)?;
            }
            // Later steps of a long call repeat the earlier ones.
            if nth >= usize::min(*steps.lock().unwrap(), 60) {
                break;
            }
        }
        Ok(())
    }
}

fn at_step(
    nth: usize,
    steps: &Arc<Mutex<usize>>,
    fabric: Fabric,
    cpu: Option<Arc<Mutex<Cpu>>>,
) -> impl FnMut(Step) + Send + 'static {
    let steps = steps.clone();
    move |_| {
        let mut steps = steps.lock().unwrap();
        if *steps == nth {
            fabric.hold(false);
        }
        *steps += 1;
        if let Some(cpu) = &cpu {
            cpu.lock().unwrap().preempt();
        }
    }
}

/// What a main thread may be doing.
const CALLS: [fn(&mut End<Safe>); 7] = [
    |b| (0..3).for_each(|_| _ = b.pd.device().next_event().unwrap()),
    |b| (0..3).for_each(|_| b.pd.device().service().unwrap()),
    |b| (0..3).for_each(|_| _ = b.cq.take_event().unwrap()),
    |b| _ = b.qp.state().unwrap(),
    |b| b.qp.modify(QpState::ReadyToSend, &none().rnr_timer(1)).unwrap(),
    |b| drop(b.pd.device().create_cq(1).unwrap()),
    |b| b.pd.create_srq::<Reliable>(2).unwrap().set_limit(0).unwrap(),
];

#[apply(case)]
fn a_handler_hears_of_messages_that_land_at_any_step_of_any_call(lab: &Lab) -> Outcome {
    Scene::each(lab, |lab, scene| {
        CALLS.into_iter().try_for_each(|call| scene.land_in(lab, true, call))
    })
}

#[apply(case)]
fn a_handler_that_is_held_back_hears_of_events_that_other_calls_have_read(lab: &Lab) -> Outcome {
    Scene::each(lab, |lab, scene| {
        CALLS.into_iter().try_for_each(|call| scene.land_in(lab, false, call))
    })
}

#[apply(case)]
fn a_handler_hears_of_a_message_for_a_cq_that_it_has_just_passed(lab: &Lab) -> Outcome {
    Scene::each(lab, |lab, scene| {
        let cpu = scene.cpu.clone();
        scene.land_in(lab, false, |_| cpu.lock().unwrap().handle())
    })
}

#[apply(case)]
fn a_handler_hears_of_messages_that_land_while_the_main_thread_waits(lab: &Lab) -> Outcome {
    Scene::each(lab, |lab, scene| {
        scene.land_in(lab, true, |b| assert!(b.cq.wait(Duration::from_micros(50)).is_err()))
    })
}

/// `Cq::wait` arms, and may return with its event still to be taken. No handler will take that.
#[apply(case)]
fn an_event_that_a_wait_left_behind_does_not_keep_the_card_interrupting(lab: &Lab) -> Outcome {
    Scene::each(lab, |_, Scene { cpu, a, b, .. }| {
        assert!(b.cq.wait(MOMENT).is_err());
        a.talks_to(b, 0..1)?;
        cpu.lock().unwrap().idle();
        Ok(())
    })
}
