//! Futures that wait for a device's events, and for its connection manager.

use std::pin::pin;

use bareverbs::connect::{Config, Refusal};
use bareverbs_model::{Fault, When};

use crate::harness::prelude::*;
use crate::harness::tasks::{Task, block_on, reacting};

#[apply(case)]
fn an_event_wakes_a_future_and_outlasts_one_that_is_dropped(lab: &Lab) -> Outcome {
    reacting(&lab.a, || {
        let (task, mut event, mut other) =
            (Task::new(), pin!(lab.a.event()), Box::pin(lab.a.event()));
        assert!(
            Task::new().poll(other.as_mut()).is_pending() && task.poll(event.as_mut()).is_pending()
        );
        lab.cards[0].set_cable(lab.port, false)?;
        drop(other);
        assert_eq!(task.finish(event)?, Event::Port(lab.port, PortEvent::Down));
        Ok(())
    })
}

#[apply(case)]
fn a_card_that_is_removed_ends_every_future(lab: &Lab) -> Outcome {
    let (mut cq, mut listener) =
        (lab.a.create_cq(8)?, lab.a.listen((Gid::default(), 1), Config::new())?);
    reacting(&lab.a, || {
        let (tasks, mut completion, mut request) =
            ([Task::new(), Task::new()], pin!(cq.next()), pin!(listener.next()));
        assert!(
            tasks[0].poll(completion.as_mut()).is_pending()
                && tasks[1].poll(request.as_mut()).is_pending()
        );
        lab.cards[0].inject(Fault::Removal, When::Always);
        assert_matches!(tasks[0].finish(completion), Err(Error::DeviceGone));
        assert_matches!(tasks[1].finish(request), Err(Error::DeviceGone));
        Ok(())
    })
}

#[apply(case)]
fn each_step_of_a_connection_wakes_its_future(lab: &Lab) -> Outcome {
    lab.again(lab.row.profile.ipv4(None), |lab| {
        lab.apart(|lab| {
            let (a, b) = Plan::reliable().ends::<Safe>(lab)?;
            let address = (lab.b.routable_gid(lab.port)?.gid, 1);
            let (mut listener, [client, server]) =
                (lab.b.listen(address, Config::new())?, [Task::new(), Task::new()]);
            reacting(&lab.a, || {
                reacting(&lab.b, || {
                    let refused = block_on(lab.a.connect(&a.qp, (address.0, 2), b"")?.outcome());
                    assert_eq!(refused.err(), Some(Refusal::NobodyListens.into()));

                    let mut request = pin!(listener.next());
                    assert!(server.poll(request.as_mut()).is_pending() && !server.is_woken());
                    let mut connecting = lab.a.connect(&a.qp, address, b"")?;
                    assert!(
                        client.poll(pin!(connecting.outcome())).is_pending(),
                        "and it is dropped"
                    );
                    let mut connected = pin!(connecting.outcome());
                    assert!(client.poll(connected.as_mut()).is_pending());
                    let mut served =
                        block_on(server.finish(request)?.accept(&b.qp, b"")?.outcome())?;
                    let (connection, mut closed) =
                        (client.finish(connected)?, pin!(served.closed()));
                    assert!(server.poll(closed.as_mut()).is_pending());
                    drop(connection);
                    Ok(server.finish(closed)?)
                })
            })
        })
    })
}
