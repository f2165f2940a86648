//! An XRC domain that two processes share.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use bareverbs::{Error, QpConfig, QpState, Qpn, Request, Srqn};
use bareverbs_linux::shared_xrc_domain;

use crate::process::Child;
use crate::{PATIENCE, open};

fn tell(mut line: &UnixStream, number: u32) {
    line.write_all(&number.to_ne_bytes()).unwrap();
}

fn hear(mut line: &UnixStream) -> u32 {
    let mut bytes = [0; 4];
    line.set_read_timeout(Some(PATIENCE)).unwrap();
    line.read_exact(&mut bytes).unwrap();
    u32::from_ne_bytes(bytes)
}

#[test]
#[ignore = "needs a guest"]
fn a_receiver_delivers_to_another_processs_queue_and_outlives_its_creators_share() {
    let (file, other_file) =
        (tempfile::NamedTempFile::new().unwrap(), tempfile::tempfile().unwrap());
    let (parent, child) = UnixStream::pair().unwrap();
    let second = Child::fork(|| {
        let device = open();
        let qpn = Qpn(hear(&child));
        let stranger = shared_xrc_domain(&device, &other_file).unwrap();
        assert!(matches!(stranger.open_receiver(qpn), Err(Error::Invalid(_))));
        let domain = shared_xrc_domain(&device, file.reopen().unwrap()).unwrap();
        let share = domain.open_receiver(qpn).unwrap();
        assert!(matches!(share.state(), Ok(QpState::ReadyToReceive | QpState::ReadyToSend)));
        let (pd, mut cq) = (device.create_pd().unwrap(), device.create_cq(8).unwrap());
        let mut srq = pd.create_xrc_srq(&domain, &cq, 4).unwrap();
        srq.post(1, pd.create_pool(1, 64).unwrap().take().unwrap()).unwrap();
        tell(&child, srq.number().0);
        let completion = cq.wait(PATIENCE).unwrap().success().unwrap();
        assert_eq!((completion.data(), completion.qpn()), (&b"from the first"[..], qpn));
        hear(&child);
    });

    let device = open();
    let (pd, mut cq) = (device.create_pd().unwrap(), device.create_cq(32).unwrap());
    let domain = shared_xrc_domain(&device, &file).unwrap();
    let receiver = domain.create_receiver(QpConfig::xrc()).unwrap();
    let mut sender = pd.create_qp(&cq, &cq, QpConfig::xrc().inline_bytes(16)).unwrap();
    receiver.connect(&sender.endpoint().unwrap()).unwrap();
    sender.connect(&receiver.endpoint().unwrap()).unwrap();
    let qpn = receiver.qpn();
    tell(&parent, qpn.0);
    let srqn = Srqn(hear(&parent));
    receiver.close().unwrap();
    sender.post_send(Request::send(b"from the first").via(srqn)).unwrap();
    cq.wait(PATIENCE).unwrap().check().unwrap();
    tell(&parent, 0);
    second.succeeds();
    assert!(domain.open_receiver(qpn).is_err(), "the receiver outlived its last share");
}
