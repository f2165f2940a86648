use bareverbs::*;

fn poll_shared(cq: &Cq) {
    let _ = cq.poll();
}

fn post_shared(send: &SendQueue) {
    let _ = send.post(Request::send(b"x"));
}

fn store_shared(memory: &Exposed) {
    let _ = memory.store_u64(0, 1);
}

fn main() {}
