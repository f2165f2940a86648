use bareverbs::*;

fn offer(buf: &Buf, pool: &Pool) {
    let _ = buf.remote();
    let _ = pool.remote();
}

fn main() {}
