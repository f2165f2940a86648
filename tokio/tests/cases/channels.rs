//! Descriptors for event loops, on a software card.

use bareverbs::{Event, Notify, PortEvent, QpAttributes, QpConfig, QpState, Scatter};
use bareverbs_linux::Channel;
use tokio::io::unix::AsyncFd;

use crate::*;

fn watch(channel: bareverbs::Result<Channel>) -> AsyncFd<Channel> {
    // SAFETY: a channel owns one descriptor for as long as it lives.
    unsafe { AsyncFd::register(channel.unwrap()) }.unwrap()
}

/// A new registration sees whether it is readable now, and not only its edges.
async fn is_cleared(channel: &AsyncFd<Channel>) -> bool {
    tokio::time::sleep(Duration::from_millis(20)).await;
    let copy = std::os::fd::AsFd::as_fd(channel.get_ref()).try_clone_to_owned().unwrap();
    // SAFETY: it owns the copy.
    let fresh = unsafe { AsyncFd::register_with_interest(copy, tokio::io::Interest::READABLE) };
    stalls(fresh.unwrap().readable()).await
}

#[tokio::test]
async fn each_event_is_an_edge_and_taking_it_clears_the_descriptor() {
    for &model in Model::ALL {
        let card = Fabric::new().add(model).unwrap();
        let device = card.open().unwrap();
        while device.next_event().unwrap().is_some() {}
        let (pd, mut cq) = (device.create_pd().unwrap(), device.create_cq(32).unwrap());
        let (completions, events) =
            (watch(Channel::of_cq(&cq)), watch(Channel::of_device(&device)));
        let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable()).unwrap();
        qp.modify(QpState::Error, &QpAttributes::new()).unwrap();
        let steps = async {
            for id in 0..20 {
                cq.arm(Notify::Any).unwrap();
                qp.post_recv(id, Scatter::none()).unwrap();
                while !cq.take_event().unwrap() {
                    completions.readable().await.unwrap().clear_ready();
                }
                assert_eq!(cq.poll().unwrap().unwrap().id(), id);
            }
            assert!(is_cleared(&completions).await, "{model}");
            card.set_cable(1, false).unwrap();
            while std::iter::from_fn(|| device.next_event().unwrap())
                .all(|it| it != Event::Port(1, PortEvent::Down))
            {
                events.readable().await.unwrap().clear_ready();
            }
            while device.next_event().unwrap().is_some() {}
            assert!(is_cleared(&events).await, "{model}");
        };
        tokio::time::timeout(PATIENCE, steps).await.unwrap();
        drop((completions, events, qp, cq, pd));
        device.close().expect("the channels have let go");
    }
}
