//! What is sent with no copy.

use bareverbs::{Buf, Frozen, Gather};

/// Registered bytes to send or to write: a [`Buf`], or a [`Frozen`] by value or by reference. They
/// must be of the connection's [`Rdma::pd`](crate::Rdma::pd).
#[derive(Debug)]
pub struct Payload(Kind);

#[derive(Debug)]
enum Kind {
    Owned(Buf),
    Shared(Frozen),
}

impl Payload {
    pub(crate) fn len(&self) -> usize {
        match &self.0 {
            Kind::Owned(buf) => buf.parts().map(<[u8]>::len).sum(),
            Kind::Shared(frozen) => frozen.len(),
        }
    }

    pub(crate) fn with<T>(self, post: impl FnOnce(Gather<'_>) -> T) -> T {
        match self.0 {
            Kind::Owned(buf) => post(buf.into()),
            Kind::Shared(frozen) => post((&frozen).into()),
        }
    }
}

impl From<Buf> for Payload {
    fn from(buf: Buf) -> Self {
        Self(Kind::Owned(buf))
    }
}

impl From<Frozen> for Payload {
    fn from(frozen: Frozen) -> Self {
        Self(Kind::Shared(frozen))
    }
}

impl From<&Frozen> for Payload {
    fn from(frozen: &Frozen) -> Self {
        frozen.clone().into()
    }
}
