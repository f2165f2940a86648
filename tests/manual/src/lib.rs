//! The examples of the manual's first pages, as doctests.
//!
//! The README's and `docs/model.md`'s are doctests of the model, and `docs/porting.md`'s of the core.

#[cfg(doctest)]
#[doc = include_str!("../../../docs/getting-started.md")]
struct GettingStarted;

#[cfg(doctest)]
#[doc = include_str!(concat!(env!("OUT_DIR"), "/guide.md"))]
struct Guide;
