//! The raw level: the semantics of C's verbs, at the least cost.
//!
//! Requests name memory by [`Sge`], and nothing tracks it, so posting is `unsafe`. An unsignalled
//! send yields no completion unless it fails, and keeping a completion queue from overrunning is
//! the caller's task. All else is the same as at the safe level, checks included.
//!
//! A queue pair takes its level from its completion queues: start with
//! [`Device::create_raw_cq`](crate::Device::create_raw_cq).
//!
//! For test rigs, [`Staged`] writes requests and descriptors of the caller's own without ringing
//! the doorbell. Each family's module sends any firmware command.
//!
#![doc = crate::verbs::example!(domains)]
//! # let peer_qp = peer_pd.create_qp(&peer_cq, &peer_cq, QpConfig::reliable())?;
//! # let mut source = peer_pd.expose(5, Access::REMOTE_READ)?;
//! # source.write(0, b"hello")?;
//! let mut cq = device.create_raw_cq(32)?;
//! let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable())?;
//! # peer_qp.connect(&qp.endpoint()?)?;
//! qp.connect(&peer_qp.endpoint()?)?;
//! let region = pd.allocate(5, Access::LOCAL_WRITE)?;
//!
//! // SAFETY: nothing touches the region until the read has completed.
//! unsafe { qp.post_send(Request::read(region.sge(0, 5)?, source.remote()))? };
//! cq.wait(timeout)?.check()?;
//! // SAFETY: no request has the region now, and peers have no access to it.
//! assert_eq!(unsafe { region.memory().as_ref() }, b"hello");
//! # Ok::<(), Error>(())
//! ```

use crate::Reliable;
pub use crate::types::Completion;
pub use crate::types::Sge;
pub use crate::verbs::level::Raw;
pub use crate::verbs::memory::region::Mr;
pub use crate::verbs::post::{Descriptor, Staged};

/// A completion queue at the raw level.
pub type Cq = crate::Cq<Raw>;
/// A batch of completions at the raw level.
pub type Completions<const N: usize> = crate::Completions<N, Raw>;
/// A queue pair at the raw level.
pub type QueuePair<T = Reliable> = crate::QueuePair<T, Raw>;
/// A queue pair's send half at the raw level.
pub type SendQueue<T = Reliable> = crate::SendQueue<T, Raw>;
/// A queue pair's receive half at the raw level.
pub type RecvQueue<T = Reliable> = crate::RecvQueue<T, Raw>;
/// A shared receive queue at the raw level.
pub type Srq<T = Reliable> = crate::Srq<T, Raw>;
/// A send request at the raw level.
pub type Request<'a, T = Reliable> = crate::Request<'a, T, Raw>;
