//! The call that posts a work request to a queue of any kind and family.

use core::mem::{ManuallyDrop, MaybeUninit};
use core::ptr::{self, NonNull};

use super::data::{Data, Wr};
use super::poster::Poster;
use super::{Rejected, Scatter};
use crate::families::rings::{ByRing, Variant, by_ring};
use crate::families::{RecvRing, SendRing, SharedRing, dispatch};
use crate::queue::{
    Action, Cursor, FreeList, Payload, PostCursor, Ring, SharedReceives, Work, likely, verb,
};
use crate::types::{Service, Sge};
use crate::{Buf, Level, Lkey, Transport};

/// The poster's side of a send queue, a receive queue or an SRQ. `E` is its enum of rings.
///
/// For its unsafe methods, a request must be of the queue's side, and the memory of a raw one must
/// be the card's until it completes.
#[derive(Debug)]
#[repr(C)]
pub(in crate::verbs) struct Lane<T, L, E, C = PostCursor> {
    pub ring: E,
    pub poster: Poster<T, L, C>,
    /// Where a [`Post`] leaves its refusal, so that it returns only one word.
    refusal: MaybeUninit<Rejected>,
}

impl<T, L, E, C> Lane<T, L, E, C> {
    pub fn new(ring: E, poster: Poster<T, L, C>) -> Self {
        Self { ring, poster, refusal: MaybeUninit::uninit() }
    }
}

/// A part of a request. One that its kind does not use costs the caller nothing.
type Word = MaybeUninit<u64>;
type HalfWord = MaybeUninit<u32>;

/// Posts a request of one kind, and returns where its refusal lies if it has one. The request comes
/// in parts, the usual ones first, so that those travel in registers. [`join`] names them.
type Post<Q> = unsafe fn(&mut Q, u64, u64, Word, Word, Word, Word, HalfWord, Word) -> Refused;
type Refused = Option<NonNull<Rejected>>;

/// The functions that post one kind of request, one for each family.
pub(in crate::verbs) type Posts<Q> = &'static ByRing<Post<Q>>;

/// An action, and its bytes.
#[repr(C)]
union Parts<'a> {
    action: Action<'a>,
    words: Words,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Words {
    verb: u8,
    half: HalfWord,
    rest: [Word; 3],
}

/// Puts together the request that `submit` has taken apart.
///
/// # Safety
///
/// The parts are those of a request of level `L` with that verb. It has one run of inline bytes if
/// `INLINE`, and otherwise one SGE or buffer.
#[inline(always)]
unsafe fn join<'a, L: Level, const VERB: u8, const INLINE: bool>(
    id: u64,
    (address, size): (u64, Word),
    options: Word,
    (half, rest): (HalfWord, [Word; 3]),
) -> Wr<'a> {
    let pointer = ptr::with_exposed_provenance_mut::<u8>(address as usize);
    // SAFETY: the caller's duty covers it.
    unsafe {
        let data = if INLINE {
            Data::Memory(Payload::Inline(&*ptr::slice_from_raw_parts(
                pointer,
                size.assume_init() as usize,
            )))
        } else if L::SAFE {
            Data::Buf(Buf::from_raw(NonNull::new_unchecked(pointer.cast())))
        } else {
            let (len, lkey) =
                (size.assume_init() as u32, Lkey((size.assume_init() >> u32::BITS) as u32));
            Data::Memory(Payload::One(Sge { address, len, lkey }))
        };
        let action = Parts { words: Words { verb: VERB, half, rest } }.action;
        Wr { work: Work { id, action, options: options.assume_init() }, data }
    }
}

macro_rules! lanes {
    ($($rings:ident: $ring:ident, $cursor:ident, $are_sends:literal;)*) => {$(
        impl<T: Transport, L: Level> Lane<T, L, $rings, $cursor> {
            /// The functions for requests of that kind, as for [`join`].
            #[inline]
            pub fn posts<const VERB: u8, const INLINE: bool>() -> Posts<Self> {
                &const { by_ring!($rings, R => Self::post::<R, VERB, INLINE, false> as Post<Self>) }
            }

            /// A [`Post`] for the ring `R`. Inline bytes that are not short go on to its `LONG` twin.
            #[inline(never)]
            #[allow(clippy::too_many_arguments, reason = "they travel in registers")]
            unsafe fn post<R: $ring + Variant<$rings>, const VERB: u8, const INLINE: bool, const LONG: bool>(
                &mut self, id: u64, address: u64, size: Word, a: Word, b: Word, options: Word, half: HalfWord, c: Word,
            ) -> Refused {
                // The usual verbs have no such parts, and need not keep them for the calls below.
                let (half, c) = match VERB {
                    verb::SEND | verb::WRITE | verb::READ | verb::RECV => (HalfWord::zeroed(), Word::zeroed()),
                    _ => (half, c),
                };
                let options = if $are_sends { options } else { Word::new(Work::SIGNALED) };
                // SAFETY: `submit` has picked this function for the ring and the request. The request
                // is put together again only if it has not been posted.
                unsafe {
                    let mut wr = ManuallyDrop::new(join::<L, VERB, INLINE>(id, (address, size), options, (half, [a, b, c])));
                    wr.work.make_ordinary(T::SERVICE == Service::XrcSend);
                    if const { INLINE && !LONG }
                        && let Data::Memory(Payload::Inline(bytes)) = wr.data
                        && !likely(<$cursor as Cursor<R>>::is_short(&wr.work.action, bytes))
                    {
                        return self.post::<R, VERB, INLINE, true>(id, address, size, a, b, options, half, c);
                    }
                    if likely(self.poster.post_plain(R::of(&mut self.ring), &mut wr)) {
                        return None;
                    }
                    self.post_slowly::<VERB, INLINE>(id, address, size, a, b, options, half, c)
                }
            }

            /// A [`Post`] for any family, which takes the general path.
            #[cold]
            #[inline(never)]
            #[allow(clippy::too_many_arguments, reason = "they stay in their registers")]
            unsafe fn post_slowly<const VERB: u8, const INLINE: bool>(
                &mut self, id: u64, address: u64, size: Word, a: Word, b: Word, options: Word, half: HalfWord, c: Word,
            ) -> Refused {
                // SAFETY: the caller's duty is the same.
                let outcome = unsafe {
                    self.submit_any(join::<L, VERB, INLINE>(id, (address, size), options, (half, [a, b, c])), true)
                };
                outcome.err().map(|rejected| self.refusal.write(rejected).into())
            }

            /// Posts a request and rings for it. `posts` must be those for its kind, if it has any.
            #[inline]
            pub unsafe fn submit(&mut self, wr: Wr<'_>, posts: Option<Posts<Self>>) -> Result<(), Rejected> {
                // A solicited send waits for an interrupt, and a fenced one for a round trip. Leaving
                // those to the general path saves all others the decoding of their flags.
                let posts = posts.filter(|_| wr.work.is_ordinary(T::SERVICE == Service::XrcSend));
                // SAFETY: the function is for this ring and this request, whose buffer moves into the
                // queue or into the refusal, which is read once. The caller vouches for the rest.
                unsafe {
                    let Some(posts) = posts else { return self.submit_any(wr, true) };
                    let (Wr { work, data }, post) = (&*ManuallyDrop::new(wr), posts.get(self.ring.row()));
                    let (address, size) = data.words();
                    let Words { half, rest: [a, b, c], .. } = Parts { action: work.action }.words;
                    let options = if $are_sends { Word::new(work.options) } else { Word::uninit() };
                    post(self, work.id, address, size, a, b, options, half, c).map_or(Ok(()), |it| Err(it.read()))
                }
            }

            /// Posts a receive and rings for it.
            #[inline]
            #[allow(dead_code, reason = "a send queue takes none")]
            pub unsafe fn receive(&mut self, id: u64, into: Scatter<'_, L>) -> Result<(), Rejected> {
                let wr = into.into_receive(id);
                let posts = wr.data.is_one().then(Self::posts::<{ verb::RECV }, false>);
                // SAFETY: the caller's duty is the same.
                unsafe { self.submit(wr, posts) }
            }

            /// Checks and writes any request, and rings for it if it is `alone`.
            #[inline(never)]
            pub unsafe fn submit_any(&mut self, wr: Wr<'_>, alone: bool) -> Result<(), Rejected> {
                // SAFETY: the ring is the poster's, and the caller vouches for the rest.
                dispatch!($rings, &mut self.ring, ring => unsafe { self.poster.post_any(ring, wr, alone) })
            }

            /// Posts requests in order, with one doorbell. The loop is compiled for each iterator.
            #[inline]
            pub unsafe fn submit_all<'a>(&mut self, requests: impl Iterator<Item = Wr<'a>>) -> Result<(), Rejected> {
                // SAFETY: the ring is the poster's, and the caller vouches for the rest.
                dispatch!($rings, &mut self.ring, ring => unsafe { self.poster.post_all::<_, $are_sends>(ring, requests) })
            }
        }
    )*};
}

lanes! {
    SendRing: Ring, PostCursor, true;
    RecvRing: Ring, PostCursor, false;
    SharedRing: SharedReceives, FreeList, false;
}
