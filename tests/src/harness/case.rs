//! A test, and how it fails.

use std::error::Error;
use std::panic::Location;

/// A test body, which runs on a `Bed` or in a `Lab`.
pub struct Case<B> {
    pub module: &'static str,
    pub name: &'static str,
    pub body: fn(&B) -> Outcome,
}

inventory::collect!(Case<super::bed::Bed>);
#[cfg(feature = "lab")]
inventory::collect!(Case<super::lab::Lab>);

/// Lists a function as a test; one that is generic over the level, as two.
macro_rules! case {
    ($(#[$doc:meta])* fn $name:ident($bed:ident: &$kind:ty $(,)?) -> Outcome $body:block) => {
        $(#[$doc])*
        fn $name($bed: &$kind) -> Outcome $body
        case!(@list $kind, stringify!($name), $name);
    };
    ($(#[$doc:meta])* fn $name:ident<$level:ident: Kit>($bed:ident: &$kind:ty $(,)?) -> Outcome $body:block) => {
        $(#[$doc])*
        fn $name<$level: Kit>($bed: &$kind) -> Outcome $body
        case!(@list $kind, concat!(stringify!($name), "::raw"), $name::<Raw>);
        case!(@list $kind, concat!(stringify!($name), "::safe"), $name::<Safe>);
    };
    (@list $kind:ty, $name:expr, $body:expr) => {
        inventory::submit!(Case::<$kind> { module: module_path!(), name: $name, body: $body });
    };
}
pub(crate) use case;

pub type Outcome<T = ()> = Result<T, Failure>;

/// An error that a test did not expect, and the line that met it.
#[derive(Debug)]
pub struct Failure {
    pub error: Box<dyn Error>,
    pub at: &'static Location<'static>,
}

impl Failure {
    /// The error of the verbs behind it, if there is one.
    pub fn verbs_error(&self) -> Option<bareverbs::Error> {
        let rejected = self.error.downcast_ref::<bareverbs::Rejected>();
        self.error.downcast_ref().copied().or(rejected.map(|rejected| rejected.error))
    }
}

impl<E: Error + 'static> From<E> for Failure {
    #[track_caller]
    fn from(error: E) -> Self {
        Self { error: Box::new(error), at: Location::caller() }
    }
}
