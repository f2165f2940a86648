//! Asynchronous events, which go to the context of the object that they are about.

use std::ffi::c_int;
use std::sync::Arc;

use bareverbs::{Event, PortEvent, QpEvent};

use super::{Context, Cq, Qp, Srq};
use crate::abi::*;
use crate::call::{Result, explain};
use crate::card::Card;
use crate::object::{Any, Handle, Kind, Object};
use crate::process::CONTEXTS;
use crate::queue::receive;

pub struct AsyncEvent {
    c: ibv_async_event,
    about: Option<Arc<dyn Any>>,
}

impl Context {
    fn raise<K: Kind>(&self, object: &Object<K>, event_type: u32) {
        let c = ibv_async_event { element: object.handle().address(), event_type };
        self.events
            .push(AsyncEvent { c, about: Some(object.erased()) }, |_| object.life.is_alive());
    }

    pub fn discard_events_of(&self, object: &dyn Any) {
        self.events.remove(|it| {
            it.about.as_ref().is_some_and(|it| it.life().serial == object.life().serial)
        });
    }
}

fn tell_all(event_type: u32, port: u8) {
    // The port is an `int` at the start of the union.
    let element = usize::from_ne_bytes(std::array::from_fn(|at| {
        *c_int::from(port).to_ne_bytes().get(at).unwrap_or(&0)
    }));
    for context in CONTEXTS.lock().iter() {
        context
            .events
            .push(AsyncEvent { c: ibv_async_event { element, event_type }, about: None }, |_| true);
    }
}

/// C's number for it, and what went wrong, if anything.
fn of_qp(event: QpEvent) -> Option<(u32, Option<&'static str>)> {
    Some(match event {
        QpEvent::Fatal => (IBV_EVENT_QP_FATAL, Some("the card could not go on with it")),
        QpEvent::InvalidRequest => {
            (IBV_EVENT_QP_REQ_ERR, Some("its peer sent a request that it cannot take"))
        }
        QpEvent::AccessViolation => (
            IBV_EVENT_QP_ACCESS_ERR,
            Some(
                "its peer used a key that is unknown or of another PD, or went past a region's bounds or rights, or the QP's",
            ),
        ),
        QpEvent::Established => (IBV_EVENT_COMM_EST, None),
        QpEvent::Drained => (IBV_EVENT_SQ_DRAINED, None),
        QpEvent::PathMigrated => (IBV_EVENT_PATH_MIG, None),
        QpEvent::MigrationFailed => (IBV_EVENT_PATH_MIG_ERR, None),
        QpEvent::LastReceive => (IBV_EVENT_QP_LAST_WQE_REACHED, None),
        _ => return None,
    })
}

fn of_port(event: PortEvent) -> Option<u32> {
    Some(match event {
        PortEvent::Active => IBV_EVENT_PORT_ACTIVE,
        PortEvent::Down => IBV_EVENT_PORT_ERR,
        PortEvent::GidsChanged => IBV_EVENT_GID_CHANGE,
        PortEvent::LidChanged => IBV_EVENT_LID_CHANGE,
        PortEvent::PkeysChanged => IBV_EVENT_PKEY_CHANGE,
        PortEvent::Reregister => IBV_EVENT_CLIENT_REREGISTER,
        PortEvent::SmChanged => IBV_EVENT_SM_CHANGE,
        _ => return None,
    })
}

/// Takes the card's events. It fails once there will be no more.
pub fn pass_on_events(card: &Card) -> Result<()> {
    let of_srq =
        |number, kind| card.srqs.get(number).iter().for_each(|it| it.context.raise(it, kind));
    while let Some(event) = card.device.next_event()? {
        match event {
            Event::Qp(qpn, event) => {
                if let Some((qp, (kind, why))) = card.qps.get(qpn.0).zip(of_qp(event)) {
                    why.inspect(|why| explain(format_args!("QP {qpn} has failed: {why}")));
                    qp.context.raise(&qp, kind);
                }
            }
            Event::CqError(cqn) => {
                if let Some(cq) = card.cqs.get(cqn.0) {
                    explain(format_args!(
                        "a CQ has overrun: it holds {} completions, and more came before they were polled",
                        cq.read(|it| it.cqe)
                    ));
                    cq.context.raise(&cq, IBV_EVENT_CQ_ERR);
                }
            }
            Event::SrqError(srqn) => of_srq(srqn.0, IBV_EVENT_SRQ_ERR),
            Event::SrqLimit(srqn) => of_srq(srqn.0, IBV_EVENT_SRQ_LIMIT_REACHED),
            Event::Port(port, event) => {
                of_port(event).into_iter().for_each(|it| tell_all(it, port))
            }
            Event::DeviceFatal => {
                tell_all(IBV_EVENT_DEVICE_FATAL, 0);
                explain("the card has failed, or has been removed");
                return Err(bareverbs::Error::DeviceGone.into());
            }
            _ => explain(
                "asynchronous events came faster than they could be taken, and some are lost",
            ),
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_async_event(
    context: Handle<Context>,
    into: &mut std::mem::MaybeUninit<ibv_async_event>,
) -> c_int {
    let deliver =
        |AsyncEvent { c, about }| about.iter().fold(c, |c, it| (it.life().deliver(), c).1);
    receive("ibv_get_async_event", || Ok(&context.get()?.events), deliver)
        .map_or(-1, |it| (into.write(it), 0).1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    let at = event.element;
    // SAFETY: `raise` has given each kind of event such an object.
    let life = unsafe {
        match event.event_type {
            IBV_EVENT_CQ_ERR => &Handle::<Cq>::at(at).trusted().life,
            IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED => {
                &Handle::<Srq>::at(at).trusted().life
            }
            IBV_EVENT_QP_FATAL..=IBV_EVENT_PATH_MIG_ERR | IBV_EVENT_QP_LAST_WQE_REACHED => {
                &Handle::<Qp>::at(at).trusted().life
            }
            _ => return,
        }
    };
    life.acknowledge(1);
}
