use bareverbs::*;

fn read_on_ud(qp: &mut QueuePair<Datagram>, buf: Buf, at: Remote) {
    let _ = qp.post_send(Request::read(buf, at));
}

fn send_on_ud_to_nobody(qp: &mut QueuePair<Datagram>, buf: Buf) {
    let _ = qp.post_send(Request::send(buf));
}

fn atomic_on_uc(qp: &mut QueuePair<Unreliable>, buf: Buf, at: Remote) {
    let _ = qp.post_send(Request::fetch_add(buf, at, 1));
}

fn datagram_on_rc(qp: &mut QueuePair, buf: Buf, to: Destination) {
    let _ = qp.post_send(Request::datagram(buf, to));
}

fn receive_on_xrc(qp: &mut QueuePair<Xrc>, buf: Buf) {
    let _ = qp.post_recv(0, buf);
}

fn connect_ud(qp: &QueuePair<Datagram>, peer: &Endpoint) {
    let _ = qp.connect(peer);
}

fn main() {}
