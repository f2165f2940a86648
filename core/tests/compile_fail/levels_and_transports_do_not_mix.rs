use bareverbs::*;

fn two_levels(pd: &Pd, safe: &CqHandle, raw: &CqHandle<raw::Raw>) {
    let _ = pd.create_qp(safe, raw, QpConfig::reliable());
}

fn safe_receives_on_a_raw_queue(pd: &Pd, cq: &CqHandle<raw::Raw>, srq: &SrqHandle) {
    let _ = pd.create_qp_with_srq(cq, cq, srq, QpConfig::reliable());
}

fn datagrams_into_receives_with_no_room_for_a_header(pd: &Pd, cq: &CqHandle, srq: &SrqHandle) {
    let _ = pd.create_qp_with_srq(cq, cq, srq, QpConfig::datagram(1));
}

fn main() {}
