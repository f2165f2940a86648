use bareverbs::*;

fn address(qp: &mut QueuePair<Datagram>, handle: AddressHandle) {
    let request = Request::datagram(b"x", handle.to(Qpn(1), 1));
    drop(handle);
    let _ = qp.post_send(request);
}

fn window(qp: &mut QueuePair, window: &Window, memory: Exposed) {
    let request = Request::bind(window, memory.span(0, 1).unwrap(), Access::REMOTE);
    drop(memory);
    let _ = qp.post_send(request);
}

fn main() {}
