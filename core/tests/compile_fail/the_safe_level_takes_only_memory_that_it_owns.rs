use bareverbs::*;

fn lend_a_buffer(buf: &mut Buf) -> Scatter<'_> {
    buf.into()
}

fn receive_into_a_slice(bytes: &mut [u8]) -> Scatter<'_> {
    bytes.into()
}

fn name_an_address(sge: raw::Sge) -> Scatter<'static> {
    sge.into()
}

fn post_a_raw_request(qp: &mut QueuePair, request: raw::Request) {
    let _ = qp.post_send(request);
}

fn copy_a_buffer(buf: &Buf) -> Buf {
    Buf::clone(buf)
}

fn main() {}
