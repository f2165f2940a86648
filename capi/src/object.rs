//! What programs hold pointers to: C's structure, with our own state behind it.

use std::cell::UnsafeCell;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use bareverbs::CloseError;
use libc::EBUSY;

use crate::call::{Fault, Result};
use crate::process::{Mutex, Process, lock};

/// How long destroying an object waits for another thread to acknowledge its events.
const ACKNOWLEDGE: Duration = Duration::from_secs(10);

/// Our state for one kind of object.
pub trait Kind: Sized + 'static {
    type C;
    const NAME: &'static str;
    /// Where in `C` the program's pointer points.
    const OFFSET: usize = 0;

    /// Frees all that it has, or else nothing.
    fn close(object: &Object<Self>) -> Result<()>;

    /// Discards its events that the program has not taken. It is no longer alive.
    fn discard_events(_: &Object<Self>) {}

    /// Does what the kernel would as the process ends, and peers can see.
    fn at_exit(_: &Object<Self>) {}
}

#[repr(C)]
pub struct Object<K: Kind> {
    c: UnsafeCell<K::C>,
    inner: K,
    pub life: Life,
    this: Weak<Self>,
}

// SAFETY: our state is under locks. C's structure is shared as it is in libibverbs: a field changes
// only in a call that the program must keep apart from its other uses of that field.
unsafe impl<K: Kind> Send for Object<K> {}
// SAFETY: as above.
unsafe impl<K: Kind> Sync for Object<K> {}

/// What every kind has.
pub struct Life {
    process: &'static Process,
    pub serial: u64,
    is_alive: AtomicBool,
    /// How many objects have it as a parent.
    users: AtomicU32,
    parents: Mutex<Vec<Arc<dyn Any>>>,
    /// How many of its events the program has taken and not acknowledged.
    unacknowledged: AtomicU32,
}

/// An object of any kind.
pub trait Any: Send + Sync {
    fn life(&self) -> &Life;
    fn name(&self) -> &'static str;
    fn erased(&self) -> Arc<dyn Any>;
    /// Destroys it, whatever uses it.
    fn end(&self) -> Result<()>;
    fn at_exit(&self);
}

impl Life {
    pub fn is_alive(&self) -> bool {
        self.is_alive.load(SeqCst)
    }

    pub fn is_inherited(&self) -> bool {
        !self.process.is_this_one()
    }

    pub fn has_parent(&self, parent: &dyn Any) -> bool {
        lock(&self.parents).iter().any(|it| it.life().serial == parent.life().serial)
    }

    /// Keeps these from being destroyed, and no longer those that it has kept so far.
    pub fn set_parents(&self, parents: &[&dyn Any]) {
        parents.iter().for_each(|it| _ = it.life().users.fetch_add(1, Relaxed));
        let old =
            mem::replace(&mut *lock(&self.parents), parents.iter().map(|it| it.erased()).collect());
        old.iter().for_each(|it| _ = it.life().users.fetch_sub(1, Relaxed));
    }

    pub fn deliver(&self) {
        self.unacknowledged.fetch_add(1, SeqCst);
    }

    pub fn acknowledge(&self, events: u32) {
        _ = self.unacknowledged.fetch_update(SeqCst, SeqCst, |it| Some(it.saturating_sub(events)));
    }

    /// Returns how many events have still not been acknowledged when the time is up.
    fn await_acknowledgement(&self) -> u32 {
        let start = Instant::now();
        while self.unacknowledged.load(SeqCst) != 0 && start.elapsed() < ACKNOWLEDGE {
            thread::sleep(Duration::from_micros(200));
        }
        self.unacknowledged.load(SeqCst)
    }
}

impl<K: Kind> Object<K> {
    /// Makes an object, which lives until it is destroyed. `c` is given a number for its `handle`.
    pub fn new(inner: K, parents: &[&dyn Any], c: impl FnOnce(u32) -> K::C) -> Arc<Self> {
        let process = Process::this();
        let life = Life {
            process,
            serial: process.next_serial(),
            is_alive: true.into(),
            users: 0.into(),
            parents: Mutex::default(),
            unacknowledged: 0.into(),
        };
        life.set_parents(parents);
        let c = c(life.serial as u32).into();
        let object = Arc::new_cyclic(|this| Self { c, inner, life, this: this.clone() });
        process.add(object.clone());
        object
    }

    pub fn handle(&self) -> Handle<K> {
        Handle(self.this.as_ptr().wrapping_byte_add(K::OFFSET))
    }

    pub fn share(&self) -> Arc<Self> {
        self.this.upgrade().expect("a reference to an object is one into its `Arc`")
    }

    /// Reads some fields of C's structure.
    #[inline]
    pub fn read<T>(&self, read: impl FnOnce(&K::C) -> T) -> T {
        // SAFETY: as for `Sync`, and the reference does not outlive the call.
        read(unsafe { &*self.c.get() })
    }

    /// Changes some.
    #[inline]
    pub fn write(&self, write: impl FnOnce(&mut K::C)) {
        // SAFETY: as for `read`.
        write(unsafe { &mut *self.c.get() });
    }

    /// Destroys it, unless it is in use. libibverbs would wait for ever for its events to be acknowledged.
    pub fn destroy(&self) -> Result<()> {
        let name = K::NAME;
        if self.life.users.load(Relaxed) != 0 {
            let users = self.life.process.children(self);
            let (count, first) = (users.len(), users.first().map_or("object", |it| it.name()));
            return Err(Fault::new(
                EBUSY,
                format!("the {name} is still in use, by a {first} ({count} in all)"),
            ));
        }
        match self.life.await_acknowledgement() {
            0 => self.end().map(|()| _ = self.life.await_acknowledgement()),
            count => Err(Fault::new(
                EBUSY,
                format!("{count} of the {name}'s events have not been acknowledged"),
            )),
        }
    }
}

impl<K: Kind> Any for Object<K> {
    fn life(&self) -> &Life {
        &self.life
    }

    fn name(&self) -> &'static str {
        K::NAME
    }

    fn erased(&self) -> Arc<dyn Any> {
        self.share()
    }

    fn at_exit(&self) {
        K::at_exit(self);
    }

    fn end(&self) -> Result<()> {
        K::close(self)?;
        self.life.is_alive.store(false, SeqCst);
        K::discard_events(self);
        self.life.set_parents(&[]);
        self.life.process.retire(self.life.serial);
        Ok(())
    }
}

impl<K: Kind> Deref for Object<K> {
    type Target = K;

    #[inline]
    fn deref(&self) -> &K {
        &self.inner
    }
}

/// A program's pointer to an object. It is null, or came from [`Object::handle`].
#[repr(transparent)]
pub struct Handle<K: Kind>(*const Object<K>);

impl<K: Kind> Clone for Handle<K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K: Kind> Copy for Handle<K> {}

impl<K: Kind> PartialEq for Handle<K> {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl<K: Kind> Handle<K> {
    pub const NULL: Self = Self(ptr::null());

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn address(self) -> usize {
        self.0.expose_provenance()
    }

    /// # Safety
    ///
    /// The number came from [`address`](Self::address), of this kind.
    pub unsafe fn at(address: usize) -> Self {
        Self(ptr::with_exposed_provenance(address))
    }

    /// For a call through a table that the program has just found by this pointer.
    #[inline]
    pub fn trusted<'a>(self) -> &'a Object<K> {
        // SAFETY: it is ours and not null. One that has been destroyed stays allocated for a long
        // while, and its use after that is the same error as with libibverbs.
        unsafe { &*self.0.byte_sub(K::OFFSET) }
    }

    /// The object, if it is alive and this process's.
    pub fn get<'a>(self) -> Result<&'a Object<K>> {
        let name = K::NAME;
        match (!self.is_null()).then(|| self.trusted()) {
            None => Err(Fault::invalid(format!("the {name} is a null pointer"))),
            Some(object) if object.life.is_inherited() => Err(inherited()),
            Some(object) if !object.life.is_alive() => Err(destroyed(name)),
            Some(object) => Ok(object),
        }
    }

    pub fn optional<'a>(self) -> Result<Option<&'a Object<K>>> {
        (!self.is_null()).then(|| self.get()).transpose()
    }

    /// A forked child only gives up its copy.
    pub fn destroy(self) -> Result<()> {
        if !self.is_null() && self.trusted().life.is_inherited() {
            Ok(())
        } else {
            self.get()?.destroy()
        }
    }
}

pub fn destroyed(name: &str) -> Fault {
    Fault::invalid(format!("the {name} has been destroyed"))
}

pub fn inherited() -> Fault {
    Fault::new(
        libc::EACCES,
        "that belongs to the process that forked this one; open the device again",
    )
}

/// One of our handles, until its object is destroyed.
pub struct Slot<T>(Mutex<Option<T>>);

impl<T> Slot<T> {
    pub fn new(handle: T) -> Self {
        Self(Mutex::new(Some(handle)))
    }

    pub fn with<R, E: Into<Fault>>(&self, work: impl FnOnce(&mut T) -> Result<R, E>) -> Result<R> {
        work(lock(&self.0).as_mut().ok_or_else(|| destroyed("object"))?).map_err(Into::into)
    }

    pub fn get(&self) -> Result<T>
    where
        T: Clone,
    {
        self.with(|handle| Result::<_>::Ok(handle.clone()))
    }

    pub fn take(&self) -> Option<T> {
        lock(&self.0).take()
    }

    /// The handle stays if that fails.
    pub fn close(&self, close: impl FnOnce(T) -> Result<(), CloseError<T>>) -> Result<()> {
        let place = &mut *lock(&self.0);
        place.take().map_or(Ok(()), close).map_err(|CloseError { error, handle, .. }| {
            *place = Some(handle);
            error.into()
        })
    }
}
