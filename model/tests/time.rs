//! When a fabric's clock is real.
#![cfg(feature = "std")]

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use bareverbs::{Access, ErrorKind, QpConfig, Request};
use bareverbs_model::{Fabric, FabricOptions, Fault, Model, Time, When};

const PATIENCE: Duration = Duration::from_secs(30);

#[test]
fn a_thread_that_waits_does_not_run_the_clock_past_one_that_is_slow() {
    let fabric = Fabric::new();
    let [a, b] = fabric.open_pair(Model::Mlx4).unwrap();
    let (pd, mut cq) = (a.create_pd().unwrap(), a.create_cq(32).unwrap());
    let (peer_pd, peer_cq) = (b.create_pd().unwrap(), b.create_cq(32).unwrap());
    let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable()).unwrap();
    let peer = peer_pd.create_qp(&peer_cq, &peer_cq, QpConfig::reliable()).unwrap();
    // It gives up after 8 times 4.3 s, which virtual time would pass at once.
    let patient = bareverbs::QpAttributes::new().timeout(20);
    qp.connect_with(&peer.endpoint().unwrap(), &patient).unwrap();
    let (target, started) = (peer_pd.expose(8, Access::REMOTE).unwrap(), Barrier::new(2));
    let ours = qp.endpoint().unwrap();

    thread::scope(|scope| {
        let (started, peer) = (&started, &*peer);
        let slow = scope.spawn(move || {
            peer.state().unwrap();
            started.wait();
            thread::sleep(Duration::from_millis(100));
            peer.connect(&ours).unwrap();
            started.wait();
        });
        started.wait();
        qp.post_send(Request::write(bareverbs::Gather::none(), target.remote())).unwrap();
        let (start, virtual_start) = (Instant::now(), fabric.now());
        assert_eq!(cq.wait(Duration::from_millis(300)).unwrap_err().kind(), ErrorKind::TimedOut);
        assert!(fabric.now() - virtual_start <= start.elapsed());
        started.wait();
        slow.join().unwrap();
    });

    // Alone again, it skips to the next try.
    let virtual_start = fabric.now();
    cq.wait(PATIENCE).unwrap().check().unwrap();
    let start = Instant::now();
    a.clock().pause(Duration::from_secs(3600));
    assert!(fabric.now() - virtual_start > Duration::from_secs(3600) && start.elapsed() < PATIENCE);
}

#[test]
fn in_real_time_a_lost_packet_is_sent_again_while_nobody_calls() {
    let fabric = Fabric::with(FabricOptions::new().time(Time::Real));
    let [a, b] = fabric.open_pair(Model::BnxtRe).unwrap();
    let (pd, cq) = (a.create_pd().unwrap(), a.create_cq(32).unwrap());
    let (peer_pd, peer_cq) = (b.create_pd().unwrap(), b.create_cq(32).unwrap());
    let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable()).unwrap();
    let peer = peer_pd.create_qp(&peer_cq, &peer_cq, QpConfig::reliable()).unwrap();
    qp.connect(&peer.endpoint().unwrap()).unwrap();
    peer.connect(&qp.endpoint().unwrap()).unwrap();
    let (mut pool, target) =
        (pd.create_pool(1, 1).unwrap(), peer_pd.expose(1, Access::REMOTE).unwrap());

    fabric.inject(Fault::PacketLoss, When::Nth(1));
    qp.post_send(Request::write(pool.take_with(&[7]).unwrap(), target.remote())).unwrap();
    let (start, mut seen) = (Instant::now(), [0]);
    while seen != [7] {
        assert!(start.elapsed() < PATIENCE, "nothing has run the card's timer");
        thread::sleep(Duration::from_millis(5));
        target.read(0, &mut seen).unwrap();
    }
    assert_eq!(fabric.statistics().lost, 1);
}
