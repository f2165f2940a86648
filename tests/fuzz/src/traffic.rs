//! The requests that an input posts.

use arbitrary::Arbitrary;
use bareverbs::*;

use crate::scene::{BUFFER_BYTES, End, Ledger, Link, QKEY, Scene};

/// Some receives at one end of a link, and then some requests of one kind at the other.
#[derive(Clone, Copy, Debug, Arbitrary)]
pub struct Burst {
    link: u8,
    verb: u8,
    len: u8,
    /// Two bits each: the requests, the receives that are missing, and the parts of each buffer.
    counts: u8,
    /// Each bit turns on an option.
    options: u8,
    poll: u8,
}

impl Burst {
    fn option(self, bit: u8) -> bool {
        self.options >> bit & 1 != 0
    }

    fn requests(self) -> u8 {
        self.counts % 4 + 1
    }

    fn receives(self) -> u8 {
        self.requests() - u8::from(self.counts >> 2 & 3 == 3)
    }

    fn len(self) -> usize {
        (usize::from(self.len).pow(2) / 16).min(BUFFER_BYTES)
    }

    fn buf(self, pool: &mut Pool, len: usize, may_chain: bool) -> Result<Buf> {
        let mut buf = pool.take()?;
        buf.set_len(len)?;
        Ok(if may_chain && self.counts >> 4 & 3 == 3 {
            buf.chain(pool.take_with(b"tail")?)
        } else {
            buf
        })
    }

    fn data(self, pool: &mut Pool) -> Result<Gather<'static>> {
        match self.option(1) && self.option(2) {
            true => Ok([0x5a; 32][..self.len() % 32].into()),
            false => self.buf(pool, self.len(), true).map(Gather::from),
        }
    }

    fn inboxes(self, pool: &mut Pool, ledger: &mut Ledger) -> Vec<(u64, Buf)> {
        let bufs = (0..self.receives()).map_while(|_| self.buf(pool, 0, true).ok());
        bufs.map(|buf| (ledger.id(), buf)).collect()
    }

    fn batch<'a, T: Transport, L: Level>(
        self,
        ledger: &mut Ledger,
        mut request: impl FnMut() -> Result<Request<'a, T, L>>,
    ) -> Vec<Request<'a, T, L>> {
        let requests = (1..=self.requests()).map_while(|number| {
            let signaled = self.option(3) || number == self.requests();
            Some(request().ok()?.id(ledger.id()).signaled(signaled).solicited(self.option(4)))
        });
        requests.collect()
    }

    fn unreliable<T: Connected>(self, pool: &mut Pool, to: Remote) -> Result<Request<'static, T>> {
        let data = self.data(pool)?;
        Ok(match self.verb % 4 {
            0 => Request::send(data),
            1 => Request::send_with_immediate(data, 7),
            2 => Request::write(data, to),
            _ => Request::write_with_immediate(data, to, 7),
        })
    }

    fn reliable<T: Acknowledged>(self, pool: &mut Pool, at: Remote) -> Result<Request<'static, T>> {
        let request = match self.verb % 16 {
            8 | 9 => Request::read(self.buf(pool, self.len(), true)?, at),
            10 => Request::fetch_add(self.buf(pool, 8, false)?, at, 3),
            11 => Request::compare_swap(self.buf(pool, 8, false)?, at, 0, 1),
            12 if self.option(7) => Request::send_with_invalidate(self.data(pool)?, at.rkey),
            _ => self.unreliable(pool, at)?,
        };
        Ok(request.fenced(self.option(5)))
    }

    /// Binds one of the end's windows, or a new one, or takes its key back.
    fn bind(self, qp: &mut QueuePair, end: &mut End, id: u64) -> Result<()> {
        if end.windows.len() < 2 {
            let kind = if self.option(6) { WindowKind::Type1 } else { WindowKind::Type2 };
            end.windows.push(end.pd.create_window(kind)?);
        }
        let window = &end.windows[usize::from(self.len) % end.windows.len()];
        let request = match self.option(7) {
            true => Request::invalidate(window.rkey()),
            false => Request::bind(window, end.exposed.span(0, 4096)?, Access::REMOTE),
        };
        Ok(qp.post_send(request.id(id))?)
    }
}

impl Ledger {
    fn id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id - 1
    }
}

fn turned<T>(pair: &mut [T; 2], turn: bool) -> (&mut T, &mut T) {
    let [a, b] = pair;
    if turn { (b, a) } else { (a, b) }
}

impl Scene {
    pub fn burst(&mut self, burst: Burst) -> Result<()> {
        let posted = self.link(burst.link).and_then(|link| self.post(link, burst));
        let mut polled = Ok(());
        if burst.poll < 192 {
            for end in &mut self.ends {
                polled = polled.and(end.poll(burst.poll, &mut self.ledger));
            }
        }
        posted.and(polled)
    }

    fn post(&mut self, link: usize, burst: Burst) -> Result<()> {
        let (link, ledger) = (&mut self.links[link], &mut self.ledger);
        let turn = burst.option(0) && !matches!(link, Link::Xrc(..));
        let (near, far) = turned(&mut self.ends, turn);
        let window = far.windows.first().filter(|_| burst.option(6)).map(Window::remote);
        let at = window.unwrap_or(far.exposed.remote());
        let is_shared = matches!(link, Link::Shared(_));
        // A full receive queue is no reason not to send.
        let inboxes = burst.inboxes(&mut far.pool, ledger);
        match link {
            Link::Reliable(qps) | Link::Shared(qps) => {
                let (from, to) = turned(qps, turn);
                _ = match far.srq.as_mut().filter(|_| is_shared) {
                    Some(srq) => srq.post_all(inboxes),
                    None => to.post_recvs(inboxes),
                };
                if burst.verb % 16 == 15 {
                    return burst.bind(from, near, ledger.id());
                }
                let requests = burst.batch(ledger, || burst.reliable(&mut near.pool, at));
                match <[_; 1]>::try_from(requests) {
                    Ok([alone]) => from.post_send(alone)?,
                    Err(requests) => from.post_sends(requests)?,
                }
            }
            Link::Raw(qps) => {
                let (from, to) = turned(qps, turn);
                let (data, room) =
                    (near.region.sge(0, burst.len())?, far.region.sge(0, BUFFER_BYTES)?);
                let requests = burst.batch(ledger, || {
                    Ok(if burst.verb < 128 { Request::send(data) } else { Request::read(data, at) })
                });
                // SAFETY: the CPU never touches the regions, which outlive the queue pairs.
                unsafe {
                    _ = to.post_recvs((0..burst.receives()).map(|_| (ledger.id(), room)));
                    from.post_sends(requests)?;
                }
            }
            Link::Unreliable(qps) => {
                let (from, to) = turned(qps, turn);
                _ = to.post_recvs(inboxes);
                from.post_sends(burst.batch(ledger, || burst.unreliable(&mut near.pool, at)))?;
            }
            Link::Datagram(qps, addresses) => {
                let ((from, to), (address, qpn)) =
                    (turned(qps, turn), &addresses[usize::from(turn)]);
                _ = to.post_recvs(inboxes);
                let burst = Burst { len: burst.len / 2, ..burst };
                from.post_sends(burst.batch(ledger, || {
                    let (data, to) = (burst.data(&mut near.pool)?, address.to(*qpn, QKEY));
                    Ok(match burst.verb % 2 {
                        0 => Request::datagram(data, to),
                        _ => Request::datagram_with_immediate(data, to, 7),
                    })
                }))?;
            }
            Link::Xrc(sender, _, srq) => {
                _ = srq.post_all(inboxes);
                let request = || Ok(burst.reliable(&mut near.pool, at)?.via(srq.number()));
                sender.post_sends(burst.batch(ledger, request))?;
            }
        }
        Ok(())
    }
}
