use bareverbs::*;

fn post(qp: &mut raw::QueuePair, srq: &mut raw::Srq, sge: raw::Sge) {
    let _ = qp.post_send(Request::send(sge));
    let _ = qp.post_sends([Request::send(sge)]);
    let _ = qp.post_recv(0, sge);
    let _ = srq.post(0, sge);
}

fn register(pd: &Pd, bytes: &mut [u8]) {
    let _ = pd.register(bytes.into(), Access::REMOTE);
}

fn main() {}
