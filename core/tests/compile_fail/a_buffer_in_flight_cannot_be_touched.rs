use bareverbs::*;

fn write_after_sending(qp: &mut QueuePair, mut buf: Buf) {
    let _ = qp.post_send(Request::send(buf));
    buf[0] = 1;
}

fn read_after_receiving(qp: &mut QueuePair, buf: Buf) -> u8 {
    let _ = qp.post_recv(0, buf);
    buf[0]
}

fn keep_a_slice_across_a_read(qp: &mut QueuePair, buf: Buf, from: Remote) -> u8 {
    let slice = &buf[..];
    let _ = qp.post_send(Request::read(buf, from));
    slice[0]
}

fn post_twice(qp: &mut QueuePair, srq: &mut Srq, buf: Buf) {
    let _ = srq.post(0, buf);
    let _ = qp.post_recv(0, buf);
}

fn keep_a_slice_across_reposting(qp: &mut QueuePair, done: Completion) -> u8 {
    let slice = done.data();
    let _ = qp.post_recv(0, done.into_buf().unwrap());
    slice[0]
}

fn main() {}
