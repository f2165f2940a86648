//! Two ends with their objects, and the control verbs that an input calls on them.

use std::collections::HashSet;
use std::time::Duration;

use arbitrary::Arbitrary;
use bareverbs::raw::{self, Mr};
use bareverbs::*;

pub const BUFFERS: usize = 24;
/// More than two packets of the smallest MTU that the ends agree on.
pub const BUFFER_BYTES: usize = 2200;
pub const QKEY: u32 = 0x1234;
const GROUP: (Gid, Lid) =
    (Gid([0xff, 0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1]), Lid(0xc001));
const PATIENCE: Duration = Duration::from_millis(1);

#[derive(Debug, Arbitrary)]
pub enum Call {
    Connect(Shape),
    /// As many inputs should connect as take a connection down.
    ConnectAnother(Shape),
    Poll {
        end: bool,
        how: u8,
    },
    Events {
        end: bool,
    },
    Resize {
        end: bool,
        raw: bool,
        capacity: u8,
    },
    Ask {
        end: bool,
        link: u8,
    },
    Modify {
        end: bool,
        link: u8,
        state: u8,
    },
    Reconnect {
        link: u8,
    },
    Disconnect {
        link: u8,
        close: bool,
    },
    Expose {
        end: bool,
        log_len: u8,
        access: u8,
    },
    Limit {
        end: bool,
        limit: u8,
    },
}

#[derive(Clone, Copy, Debug, Default, Arbitrary)]
pub struct Shape {
    kind: u8,
    depth: u8,
    sges: u8,
    inline_bytes: u8,
    options: u8,
}

impl Shape {
    fn of<T: Transport>(self, config: QpConfig<T>) -> QpConfig<T> {
        let sges = u32::from(self.sges % 4);
        let config = config.depth(u32::from(self.depth % 8) + 2).send_sges(sges).recv_sges(sges);
        let config =
            config.inline_bytes(self.inline_bytes.into()).low_latency(self.options & 1 != 0);
        if self.options & 2 != 0 { config.gid_index(0) } else { config }
    }
}

/// Queue pairs that can reach each other.
#[allow(clippy::large_enum_variant, reason = "there are few")]
pub enum Link {
    Reliable([QueuePair; 2]),
    Shared([QueuePair; 2]),
    Raw([raw::QueuePair; 2]),
    Unreliable([QueuePair<Unreliable>; 2]),
    Datagram([QueuePair<Datagram>; 2], Vec<(AddressHandle, Qpn)>),
    Xrc(QueuePair<Xrc>, XrcReceiver, Srq<Xrc>),
}

/// What the completions so far have shown.
#[derive(Default)]
pub struct Ledger {
    pub next_id: u64,
    seen: HashSet<u64>,
    succeeded: u32,
}

impl Ledger {
    /// Whatever a card says, a request completes at most once.
    fn note(&mut self, done: &raw::Completion) {
        assert!(done.id() < self.next_id && self.seen.insert(done.id()), "{done:?}");
        self.succeeded += u32::from(done.check().is_ok());
    }

    fn safe(&mut self, done: Completion) {
        self.note(&done);
        for part in done.buf().into_iter().flat_map(Buf::parts) {
            assert!(part.len() <= BUFFER_BYTES, "{done:?}");
            std::hint::black_box(part.last().copied());
        }
    }
}

/// Its fields are in the order in which they can be closed.
pub struct End {
    pub windows: Vec<Window>,
    pub srq: Option<Srq>,
    pub cq: Cq,
    pub raw_cq: raw::Cq,
    pub pool: Pool,
    pub exposed: Exposed,
    pub region: Mr,
    pub pd: Pd,
}

impl End {
    fn new(device: &Device) -> Result<Self> {
        let pd = device.create_pd()?;
        Ok(Self {
            windows: Vec::new(),
            srq: None,
            cq: device.create_cq(63)?,
            raw_cq: device.create_raw_cq(7)?,
            pool: pd.create_pool(BUFFERS, BUFFER_BYTES)?,
            exposed: pd.expose(8192, Access::REMOTE | Access::BIND)?,
            region: pd.allocate(BUFFER_BYTES, Access::LOCAL_WRITE)?,
            pd,
        })
    }

    fn qp<T: Transport>(&self, config: QpConfig<T>) -> Result<QueuePair<T>> {
        self.pd.create_qp(&self.cq, &self.cq, config)
    }

    fn sharing(&mut self, shape: Shape) -> Result<QueuePair> {
        let srq = match &mut self.srq {
            Some(srq) => srq,
            none => {
                none.insert(self.pd.create_srq(SrqConfig::new(6).sges((shape.sges % 4).into()))?)
            }
        };
        self.pd.create_qp_with_srq(&self.cq, &self.cq, srq, shape.of(QpConfig::reliable()))
    }

    pub fn poll(&mut self, how: u8, ledger: &mut Ledger) -> Result<()> {
        let (mut batch, mut raw_batch) = (Completions::<5>::new(), Completions::<7, _>::new());
        let raw = self.raw_cq.poll_into(&mut raw_batch);
        raw_batch.iter().for_each(|done| ledger.note(done));
        match how % 4 {
            0 => {
                for _ in 0..how / 16 {
                    let polled = self.cq.poll_into(&mut batch);
                    batch.drain().for_each(|done| ledger.safe(done));
                    polled?;
                }
            }
            1 => ledger.safe(self.cq.wait(PATIENCE)?),
            _ => {
                for _ in 0..how / 4 {
                    let Some(done) = self.cq.poll()? else { break };
                    self.pd
                        .device()
                        .reply_path(1, done.source(), done.buf().map_or(&[0; _], Buf::route_header))
                        .ok();
                    ledger.safe(done);
                }
            }
        }
        raw.map(drop)
    }

    fn events(&mut self) -> Result<()> {
        let device = self.pd.device();
        device.service()?;
        for _ in 0..8 {
            std::hint::black_box(device.next_event()?);
        }
        self.cq.take_event()?;
        self.cq.arm(Notify::Any)?;
        self.raw_cq.arm(Notify::Solicited)
    }

    fn close(self) -> Result<()> {
        let Self { windows, srq, mut cq, raw_cq, mut pool, exposed, region, pd } = self;
        windows.into_iter().try_for_each(Window::close)?;
        while cq.poll().transpose().take_if(|done| done.is_ok()).is_some() {}
        srq.map_or(Ok(()), Srq::<Reliable>::close)?;
        cq.close()?;
        raw_cq.close()?;
        let spare: Vec<_> = std::iter::from_fn(|| pool.take().ok()).take(2 * BUFFERS).collect();
        assert!(spare.len() <= BUFFERS, "a buffer came back twice");
        drop((spare, pool));
        exposed.close()?;
        region.close()?;
        Ok(pd.close()?)
    }
}

pub struct Scene {
    pub links: Vec<Link>,
    pub ends: [End; 2],
    pub ledger: Ledger,
    /// A card may have refused to give something back without anyone being told.
    may_have_leaked: bool,
}

/// Runs an expression on the two queue pairs of any link but one of XRC.
macro_rules! pairs {
    ($link:expr, $qps:pat, $cq:ident => $body:expr, $xrc:pat => $other:expr) => {
        match $link {
            Link::Reliable($qps) | Link::Shared($qps) => pairs!(@ $cq = cq, $body),
            Link::Unreliable($qps) => pairs!(@ $cq = cq, $body),
            Link::Datagram($qps, _) => pairs!(@ $cq = cq, $body),
            Link::Raw($qps) => pairs!(@ $cq = raw_cq, $body),
            $xrc => $other,
        }
    };
    (@ $name:ident = $field:ident, $body:expr) => {{
        #[allow(unused_macros)]
        macro_rules! $name {
            ($end:expr) => { &mut $end.$field };
        }
        $body
    }};
}

fn connect<T: Connected>(a: &QpControl<T>, b: &QpControl<T>) -> Result<()> {
    // Endless retries would make every pause as long as it can be.
    let chosen = QpAttributes::new().mtu(Mtu::B1024);
    let reliable = chosen.rnr_retries(2).retries(2);
    let ends = [a.endpoint()?, b.endpoint()?];
    [a, b].into_iter().zip(ends.iter().rev()).try_for_each(|(qp, peer)| {
        qp.connect_with(peer, &reliable).or_else(|error| match error {
            Error::UnexpectedAttribute { .. } => qp.connect_with(peer, &chosen),
            error => Err(error),
        })
    })
}

impl Link {
    fn connect(&self) -> Result<()> {
        match self {
            Self::Reliable([a, b]) | Self::Shared([a, b]) => connect(a, b),
            Self::Raw([a, b]) => connect(a, b),
            Self::Unreliable([a, b]) => connect(a, b),
            Self::Datagram(qps, _) => qps.iter().try_for_each(|qp| qp.activate()),
            Self::Xrc(sender, receiver, _) => connect(sender, receiver),
        }
    }

    fn close(self, [near, far]: &mut [End; 2]) -> Result<()> {
        pairs!(self, [a, b], cq => {
            a.close(cq!(near))?;
            Ok(b.close(cq!(far))?)
        }, Self::Xrc(sender, receiver, srq) => {
            sender.close(&mut near.cq)?;
            receiver.close()?;
            Ok(srq.close(&mut far.cq)?)
        })
    }
}

impl Scene {
    pub fn new(devices: [Device; 2]) -> Result<Self> {
        let ends = [End::new(&devices[0])?, End::new(&devices[1])?];
        Ok(Self { links: Vec::new(), ends, ledger: Ledger::default(), may_have_leaked: false })
    }

    /// How many requests have.
    pub fn succeeded(&self) -> u32 {
        self.ledger.succeeded
    }

    /// The index of a link. If there is none, this makes one.
    pub fn link(&mut self, choice: u8) -> Result<usize> {
        if self.links.is_empty() {
            self.call(Call::Connect(Shape {
                kind: choice,
                depth: 4,
                sges: 2,
                inline_bytes: 32,
                options: 0,
            }))?;
        }
        Ok(self.links.len() - 1 - usize::from(choice) % self.links.len())
    }

    fn connect(&mut self, shape: Shape) -> Result<()> {
        let [a, b] = &mut self.ends;
        let reliable = shape.of(QpConfig::reliable());
        let link = match shape.kind % 8 {
            0 | 1 => Link::Reliable([a.qp(reliable)?, b.qp(reliable)?]),
            2 | 3 => Link::Shared([a.sharing(shape)?, b.sharing(shape)?]),
            4 => {
                let qp = |end: &End| end.pd.create_qp(&end.raw_cq, &end.raw_cq, reliable);
                Link::Raw([qp(a)?, qp(b)?])
            }
            5 => {
                let config = shape.of(QpConfig::unreliable());
                Link::Unreliable([a.qp(config)?, b.qp(config)?])
            }
            6 => {
                let config = shape.of(QpConfig::datagram(QKEY));
                let qps = [a.qp(config)?, b.qp(config)?];
                let mut addresses = Vec::new();
                for (end, from, to) in [(&*a, &qps[0], &qps[1]), (b, &qps[1], &qps[0])] {
                    let (path, qpn) = if shape.options & 12 == 12 {
                        to.attach(GROUP.0, GROUP.1)?;
                        (Path::new(1, GROUP.1).route(Route::new(GROUP.0, 0)), Qpn(0xff_ffff))
                    } else {
                        (from.path_to(&to.endpoint()?)?, to.qpn())
                    };
                    addresses.push((end.pd.create_address(&path)?, qpn));
                }
                Link::Datagram(qps, addresses)
            }
            _ => {
                let (domain, config) =
                    (b.pd.device().create_xrc_domain()?, shape.of(QpConfig::xrc()));
                let srq = b.pd.create_xrc_srq(&domain, &b.cq, 4)?;
                Link::Xrc(a.qp(config)?, domain.create_receiver(config)?, srq)
            }
        };
        link.connect().map(|()| self.links.push(link))
    }

    pub fn call(&mut self, call: Call) -> Result<()> {
        let drops =
            matches!(call, Call::Disconnect { .. } | Call::Expose { .. } | Call::Resize { .. });
        let makes = matches!(call, Call::Connect(_) | Call::ConnectAnother(_));
        let outcome = self.run(call);
        self.may_have_leaked |= drops || makes && outcome.is_err();
        outcome
    }

    fn run(&mut self, call: Call) -> Result<()> {
        match call {
            Call::Connect(shape) | Call::ConnectAnother(shape) => self.connect(shape),
            Call::Poll { end, how } => self.ends[usize::from(end)].poll(how, &mut self.ledger),
            Call::Events { end } => self.ends[usize::from(end)].events(),
            Call::Resize { end, raw, capacity } => match &mut self.ends[usize::from(end)] {
                end if raw => end.raw_cq.resize(capacity.into()),
                end => end.cq.resize(capacity.into()),
            },
            Call::Ask { end, link } => {
                let (link, side) = (self.link(link)?, usize::from(end));
                let device = self.ends[side].pd.device();
                device.routable_gid(1).and(device.pkey(1, 1)).ok();
                pairs!(&self.links[link], qps, cq => qps[side].query(), Link::Xrc(_, it, _) => it.query()).map(drop)
            }
            Call::Modify { end, link, state } => {
                let (link, state) = (self.link(link)?, QpState::ALL[3 + usize::from(state % 4)]);
                let none = QpAttributes::new();
                let changes =
                    if state == QpState::SendDrained { none.notify_drained(true) } else { none };
                pairs!(&self.links[link], qps, cq => qps[usize::from(end)].modify(state, &changes),
                    Link::Xrc(it, ..) => it.modify(state, &changes))
            }
            Call::Reconnect { link } => {
                let link = self.link(link)?;
                let (link, [near, far], ledger) =
                    (&mut self.links[link], &mut self.ends, &mut self.ledger);
                pairs!(&mut *link, [a, b], cq => {
                    a.drain(cq!(near), |done| ledger.note(done.as_ref()))?;
                    b.reset(cq!(far))?;
                }, Link::Xrc(sender, receiver, _) => {
                    sender.reset(&mut near.cq)?;
                    receiver.modify(QpState::Reset, &QpAttributes::new())?;
                });
                link.connect()
            }
            Call::Disconnect { link, close } => {
                let link = self.link(link)?;
                let link = self.links.remove(link);
                if close { link.close(&mut self.ends) } else { Ok(()) }
            }
            Call::Expose { end, log_len, access } => {
                let end = &mut self.ends[usize::from(end)];
                let access = Access::from_bits_truncate(access.into()) - Access::ZERO_BASED;
                match log_len % 20 {
                    0..4 => end.exposed.set_access(access | Access::REMOTE),
                    log_len => Ok(end.pd.expose(1 << log_len, access)?.close()?),
                }
            }
            Call::Limit { end, limit } => self.ends[usize::from(end)]
                .srq
                .as_ref()
                .map_or(Ok(()), |srq| srq.set_limit((limit % 6).into()).and(srq.limit()).map(drop)),
        }
    }

    /// Closes everything, and tells whether all is known to have been given back.
    pub fn close(self) -> bool {
        let Self { links, mut ends, may_have_leaked, .. } = self;
        let mut devices = Vec::from_iter(ends.iter().map(|end| end.pd.device().clone()));
        devices.dedup();
        let closed = links.into_iter().try_for_each(|link| link.close(&mut ends));
        let closed = closed.and(ends.into_iter().try_for_each(End::close));
        closed.and(devices.into_iter().try_for_each(|it| Ok(it.close()?))).is_ok()
            && !may_have_leaked
    }
}
