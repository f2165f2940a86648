//! The hidden lines that the examples in the docs start with.

/// Opens an example's code block, on two software cards: `device` and `peer`. With `domains`,
/// each has a `pd` and a `cq`, and with `connected` also a `qp`.
macro_rules! example {
    () => {
        "```
# use bareverbs::*;
# use std::time::Duration;
# let [device, peer] = bareverbs_model::Fabric::new().open_pair(bareverbs_model::Model::Mlx4).unwrap();
# let timeout = Duration::from_secs(1);"
    };
    (domains) => {
        concat!(
            $crate::verbs::example!(),
            "
# let (pd, mut cq) = (device.create_pd()?, device.create_cq(64)?);
# let (peer_pd, mut peer_cq) = (peer.create_pd()?, peer.create_cq(64)?);"
        )
    };
    (connected) => {
        concat!(
            $crate::verbs::example!(domains),
            "
# let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable())?;
# let mut peer_qp = peer_pd.create_qp(&peer_cq, &peer_cq, QpConfig::reliable())?;
# qp.connect(&peer_qp.endpoint()?)?;
# peer_qp.connect(&qp.endpoint()?)?;"
        )
    };
}

pub(crate) use example;
