//! A queue pair's own access rights, which some kernel drivers widen.

use bareverbs::{Access, QpAttributes, QpConfig, QpState, Result};

use crate::open;

#[test]
#[ignore = "needs a guest"]
fn narrowed_access_is_granted_as_asked_or_refused() {
    let device = open();
    let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(256).unwrap());
    let create = |config| pd.create_qp(&cq, &cq, config);
    let narrow = QpAttributes::new().access(Access::REMOTE_READ);
    // Checks the outcome of a call, and says whether it was a refusal.
    let refused = |outcome: Result<(QpState, QpAttributes)>| match outcome {
        Ok((_, found)) => {
            assert!(!found.access.unwrap().contains(Access::REMOTE_WRITE), "{found:?}");
            false
        }
        Err(error) => {
            assert!(error.to_string().contains("peers would keep REMOTE_WRITE"), "{error}");
            true
        }
    };

    let created = create(QpConfig::reliable().access(Access::REMOTE_READ));
    let widens = refused(created.and_then(|qp| qp.query()));
    println!("this driver widens access: {widens}");

    let qp = create(QpConfig::reliable()).unwrap();
    let peer = qp.endpoint().unwrap();
    assert_eq!(refused(qp.connect_with(&peer, &narrow).and_then(|()| qp.query())), widens);
    if widens {
        assert_eq!(qp.state(), Ok(QpState::Init));
        qp.connect(&peer).unwrap();
    }
    assert_eq!(refused(qp.modify(QpState::ReadyToSend, &narrow).and_then(|()| qp.query())), widens);
    assert_eq!(qp.state(), Ok(QpState::ReadyToSend));
}
