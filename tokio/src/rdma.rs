//! One card's connections, and how they are made.

use std::io::{self, ErrorKind};
use std::sync::{Arc, PoisonError};

use bareverbs::connect::{Address, Connection, Incoming, Pending};
use bareverbs::{Access, Buf, Device, Error, Exposed, Frozen, Pd, QpConfig, Quantity, QueuePair};
use bareverbs_linux::Channel;

use crate::engine::{Engine, Queues};
use crate::error::verbs;
use crate::link::{ONE_SIDED_DEPTH, STREAM_DEPTH};
use crate::tasks::{self, Keeper};
use crate::wire::{Refusal, SHORT, Terms};
use crate::{Config, RdmaListener, RdmaStream, open};

const SEND_DEPTH: u32 = STREAM_DEPTH + ONE_SIDED_DEPTH;
/// A CQ that is full gets a larger one beside it: first for this many QPs, and at most for the second.
const QPS_PER_CQ: [u32; 2] = [16, 1024];

/// A card, with the buffers and the queues that its connections share. Clones share them too.
///
/// It belongs to the runtime that it was made in, and one lock covers all its connections. To use
/// several cores fully, make one for each.
///
/// ```
/// use bareverbs_model::{Fabric, Model};
/// use bareverbs_tokio::Rdma;
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let [near, far] = Fabric::new().open_pair(Model::Mlx5)?;
/// let (near, far) = (Rdma::new(&near)?, Rdma::new(&far)?);
/// let mut listener = far.listen(far.address(0)?).await?;
///
/// let mut client = near.connect(listener.local_addr()).await?;
/// client.write_all(b"hello").await?;
/// client.shutdown().await?;
///
/// let (mut server, mut text) = (listener.accept().await?.0, String::new());
/// server.read_to_string(&mut text).await?;
/// assert_eq!(text, "hello");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Rdma(pub(crate) Arc<Engine>);

impl Rdma {
    /// Takes a device, with the default [`Config`]. It must be called in a runtime that has I/O and time enabled.
    pub fn new(device: &Device) -> io::Result<Self> {
        Self::with(device, Config::new())
    }

    /// The same, with other choices.
    pub fn with(device: &Device, config: Config) -> io::Result<Self> {
        config.check()?;
        let engine = Engine::new(device.create_pd().map_err(verbs)?, config)?;
        let patrol = tasks::patrol(Arc::downgrade(&engine), config.keepalive);
        engine.queues.lock().unwrap_or_else(PoisonError::into_inner).tasks.spawn(patrol);
        Ok(Self(engine))
    }

    /// The one that [`RdmaListener::bind`] and [`RdmaStream::connect`] use for that address. Its
    /// card is a new one on the fabric under `bareverbs run`, and otherwise the one that the route
    /// starts at. A runtime has one for each port of a card, until it shuts down.
    pub async fn for_address(address: impl ToString) -> io::Result<Self> {
        open::shared_by_runtime(open::resolve(address.to_string()).await?).await
    }

    /// The protection domain of its connections, for pools of other sizes.
    pub fn pd(&self) -> &Pd {
        &self.0.pd
    }

    /// An address of its card's own, by GID, with that port number. It needs no IP network.
    pub fn address(&self, port: u16) -> io::Result<Address> {
        Ok((self.pd().device().routable_gid(self.0.config.port).map_err(verbs)?.gid, port).into())
    }

    /// A buffer of [`Config::message_bytes`], to fill and to send. It holds whatever it held last.
    pub fn buffer(&self) -> io::Result<Buf> {
        let mut buf = self.0.lock().buffers.take().map_err(verbs)?;
        buf.set_len(buf.capacity()).map(|()| buf).map_err(verbs)
    }

    /// A buffer that holds a copy of `bytes`.
    pub fn buffer_with(&self, bytes: &[u8]) -> io::Result<Buf> {
        let mut buf = self.buffer()?;
        buf.set(bytes).map(|()| buf).map_err(verbs)
    }

    /// The view that has exactly these bytes, if they lie in one of its buffers and that is frozen.
    /// So a `bytes::Bytes` that was made from a message can be sent on with no copy.
    pub fn frozen(&self, bytes: &[u8]) -> Option<Frozen> {
        self.0.lock().buffers.frozen(bytes)
    }

    /// Allocates memory for peers. Any of its connections' peers that knows the
    /// [`range`](Exposed::range) may use it as `access` says.
    pub fn expose(&self, len: usize, access: Access) -> io::Result<Exposed> {
        self.pd().expose(len, access).map_err(verbs)
    }

    /// Listens at an [`Address`], a `SocketAddr` or text such as `"0.0.0.0:7471"`. A port of zero takes a free one.
    pub async fn listen(&self, address: impl ToString) -> io::Result<RdmaListener> {
        RdmaListener::new(self, open::resolve(address.to_string()).await?)
    }

    /// Connects to a listener, whose address may also be a host's name and a port. Dropping the
    /// future abandons the attempt.
    pub async fn connect(&self, address: impl ToString) -> io::Result<RdmaStream> {
        let (address, config) = (open::resolve(address.to_string()).await?, self.0.config);
        let (greeting, device) = (config.terms.greeting(), self.pd().device());
        let (qp, cq) = self.create_qp(config.port)?;
        let (keeper, pending) =
            self.adopt(qp, cq, |qp| device.connect_with(qp, address, &greeting, config.connect));
        let mut pending = pending.map_err(verbs)?;
        let connection = pending.outcome().await;
        let connection = connection.map_err(|error| {
            Refusal::explain(pending.refusal_data()).unwrap_or_else(|| verbs(error))
        })?;
        let terms = Terms::of(connection.data());
        let terms = terms.map_err(|why| {
            io::Error::new(ErrorKind::InvalidData, format!("cannot use that server: {why}"))
        })?;
        Ok(RdmaStream::open(keeper, connection, terms))
    }

    /// Answers a request. One that fails is only the peer's concern.
    pub(crate) async fn accept(&self, request: Incoming) -> Option<RdmaStream> {
        let ready = Terms::of(request.data())
            .and_then(|terms| Ok((terms, self.create_qp(request.port()).or(Err(Refusal::Full))?)));
        let (terms, (qp, cq)) = match ready {
            Ok(ready) => ready,
            Err(why) => return request.reject(&why.data()).ok().and(None),
        };
        let (keeper, pending) =
            self.adopt(qp, cq, |qp| request.accept(qp, &self.0.config.terms.greeting()));
        Some(RdmaStream::open(keeper, pending.ok()?.outcome().await.ok()?, terms))
    }

    /// Makes a link of the QP, and only then lets `start` connect it: so no message finds no link.
    fn adopt(
        &self,
        qp: QueuePair,
        cq: usize,
        start: impl FnOnce(&QueuePair) -> bareverbs::Result<Pending<Connection>>,
    ) -> (Keeper, bareverbs::Result<Pending<Connection>>) {
        let key = self.0.lock().insert(&qp, cq, self.0.config.terms.window);
        // Starting takes commands to the card, during which the other connections must go on.
        let pending = start(&qp);
        self.0.lock().link(key).qp = Some(qp);
        (Keeper { engine: self.0.clone(), key, connection: None }, pending)
    }

    /// Creates a QP on the first CQ that has room, and tells which that is.
    fn create_qp(&self, port: u8) -> io::Result<(QueuePair, usize)> {
        let Engine { pd, srq, queues, .. } = &*self.0;
        let queues = &mut *queues.lock().unwrap_or_else(PoisonError::into_inner);
        let config =
            QpConfig::reliable().port(port).send_depth(SEND_DEPTH).inline_bytes(SHORT as u32);
        for (index, cq) in queues.cqs.iter().enumerate().rev() {
            match pd.create_qp_with_srq(cq, cq, srq, config) {
                Err(Error::NoRoom { .. } | Error::TooLarge { what: Quantity::QpsPerCq, .. }) => {}
                created => return created.map(|qp| (qp, index)).map_err(verbs),
            }
        }
        let index = self.add_cq(queues)?;
        let cq = &queues.cqs[index];
        pd.create_qp_with_srq(cq, cq, srq, config).map(|qp| (qp, index)).map_err(verbs)
    }

    fn add_cq(&self, Queues { cqs, tasks }: &mut Queues) -> io::Result<usize> {
        let ([least, most], index, device) = (QPS_PER_CQ, cqs.len(), self.pd().device());
        let qps = (least << (2 * index).min(16)).min(most);
        // A ring is a power of two, and has one entry that is never used.
        let capacity =
            (qps * SEND_DEPTH).max(2 * (self.0.srq.depth() + SEND_DEPTH)).next_power_of_two() - 1;
        let cq = device.create_cq(capacity.min(device.info().limits.cq_capacity)).map_err(verbs)?;
        let _inside = self.0.runtime.enter();
        let channel = tasks::watch(Channel::of_cq(&cq).map_err(verbs)?)?;
        cqs.push(cq.handle());
        self.0.lock().cqs.push(cq);
        tasks.spawn(tasks::drive(Arc::downgrade(&self.0), index, channel));
        Ok(index)
    }
}
