//! The server's send requests, the address handles that they name, and what running them does.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use bareverbs::{
    Access, AddressHandle, Error, QueuePair, Rejected, Reliable, Request, Status, Transport,
    WindowKind,
};

use super::client::RECEIVES;
use super::keys::{Grant, WORDS};
use super::links::{DEPTH, Link, State};
use super::{FLUSH_WAIT, Id, RNR_WAIT, Server, pick};
use crate::faults::Wrecked;
use crate::memory::{Loan, Memory};
use crate::queues::{Kind, QKEY, Qp};
use crate::say;

const MOST_ADDRESSES: usize = 3;

pub struct Address {
    handle: AddressHandle,
    client: usize,
}

#[derive(Clone, Debug)]
pub enum Action {
    Write,
    /// It holds up its queue until the client has a receive for it.
    Send,
    Datagram {
        address: Id,
        client: usize,
    },
    Bind {
        window: Id,
        grant: Grant,
    },
    Invalidate {
        window: Id,
    },
}

/// A send request whose completion has not been polled. What it carries is its `id`.
pub struct Posted<L: Memory> {
    pub id: Id,
    pub action: Action,
    pub signaled: bool,
    pub loan: Loan<L>,
    /// How it has ended, or none while it is queued.
    pub status: Option<Status>,
}

/// The outstanding requests that keep an address handle, a window or a region alive.
pub fn naming<L: Memory>(
    links: &BTreeMap<Id, Link<L>>,
    object: Id,
) -> impl Iterator<Item = &Posted<L>> {
    links.values().flat_map(|link| &link.sends).filter(move |request| match &request.action {
        Action::Datagram { address, .. } => *address == object,
        Action::Bind { window, grant } => *window == object || grant.region == object,
        _ => false,
    })
}

impl<L: Memory> Link<L> {
    pub fn takes_sends(&self) -> bool {
        self.qp.is_some()
            && self.kind != Kind::Xrc
            && self.state != State::Reset
            && self.sends.len() < DEPTH
    }

    fn reliable(&mut self) -> &mut QueuePair<Reliable, L> {
        let Some(Qp::Rc(qp)) = &mut self.qp else { unreachable!("it is a whole RC QP") };
        qp
    }

    /// The binds and invalidations of a window that are queued here.
    pub fn queued_for(&self, id: Id) -> impl Iterator<Item = &Action> {
        let queued = self.sends.iter().filter(|it| it.status.is_none()).map(|it| &it.action);
        queued.filter(move |action| match action {
            Action::Bind { window, .. } | Action::Invalidate { window } => *window == id,
            _ => false,
        })
    }
}

fn post<T: Transport, L: Memory>(
    qp: &mut QueuePair<T, L>,
    request: Request<T, L>,
    (id, signaled): (Id, bool),
) -> Result<(), Rejected> {
    L::send(qp, vec![request.id(id).signaled(signaled)])
}

impl<L: Memory> Server<'_, L> {
    pub(super) fn add_address(&mut self) -> Result<(), Wrecked> {
        let mut qps = self.links.values().filter_map(|link| link.qp.as_ref());
        let Some(Qp::Ud(qp)) = qps.find(|qp| matches!(qp, Qp::Ud(_))) else { return Ok(()) };
        if self.addresses.len() < MOST_ADDRESSES {
            let client = self.random.usize(..2);
            let path = qp.path_to(&self.clients[client].mailbox.endpoint().unwrap()).unwrap();
            let handle = self.weather.attempt(self.counts, || self.pd.create_address(&path))?;
            let id = self.new_id();
            say!(self, "address {id}: to client {client}");
            self.addresses.insert(id, Address { handle, client });
        }
        Ok(())
    }

    pub(super) fn end_address(&mut self) -> Result<(), Wrecked> {
        pick(&mut self.random, &self.addresses, |_| true)
            .map_or(Ok(()), |id| self.remove_address(id))
    }

    fn remove_address(&mut self, id: Id) -> Result<(), Wrecked> {
        let Address { handle, .. } = self.addresses.remove(&id).unwrap();
        if self.closes("address", id) {
            handle.close().expect("an address handle should close, whatever names it");
        }
        self.counts.add("handles dropped under a request", self.is_awaited(id).into());
        // The next handle is the likeliest to get the old one's number.
        if self.random.bool() { self.add_address() } else { Ok(()) }
    }

    /// Whether a request that has not run names that object.
    pub(super) fn is_awaited(&self, object: Id) -> bool {
        naming(&self.links, object).any(|request| request.status.is_none())
    }

    /// The identifier of a link's next request, and whether it is signalled.
    fn next_request(&mut self, link: Id) -> (Id, bool) {
        // A raw queue that is full of silent requests would stay so.
        let is_last = !L::IS_SAFE && self.links[&link].sends.len() + 1 == DEPTH;
        (self.new_id(), is_last || self.random.f64() >= self.silence_rate)
    }

    fn posted(&mut self, link: Id, (id, signaled): (Id, bool), action: Action, loan: Loan<L>) {
        say!(self, "QP {link}: request {id}, signalled {signaled}: {action:?}");
        let link = self.links.get_mut(&link).unwrap();
        link.sends.push_back(Posted { id, action, signaled, loan, status: None });
        self.counts.add("sends", 1);
        let time = if link.state == State::Up { Duration::ZERO } else { FLUSH_WAIT };
        self.come_to_rest(time);
    }

    /// Posts a write, a send or a datagram.
    pub(super) fn post_data(&mut self) -> Result<(), Wrecked> {
        let Some(id) = pick(&mut self.random, &self.links, Link::takes_sends) else {
            return Ok(());
        };
        let address = pick(&mut self.random, &self.addresses, |_| true);
        if self.links[&id].kind == Kind::Ud && address.is_none() {
            return Ok(());
        }
        let (name, blocks) = (self.next_request(id), self.one_in(8));
        let mut loan = self.stock.lend(&[&name.0.to_ne_bytes()], 0);
        let (link, data) = (self.links.get_mut(&id).unwrap(), L::gather(&mut loan.lent));
        let action = match (link.qp.as_mut().unwrap(), address) {
            (Qp::Rc(qp), _) if blocks => {
                post(qp, Request::send(data), name).unwrap();
                Action::Send
            }
            (Qp::Rc(qp), _) => {
                post(qp, Request::write(data, self.clients[link.client].target.remote()), name)
                    .unwrap();
                Action::Write
            }
            (Qp::Ud(qp), Some(address)) => {
                let Address { ref handle, client } = self.addresses[&address];
                let to = handle.to(self.clients[client].mailbox.qpn(), QKEY);
                post(qp, Request::datagram(data, to), name).unwrap();
                Action::Datagram { address, client }
            }
            _ => unreachable!("no other QP takes sends"),
        };
        self.posted(id, name, action, loan);
        match address.filter(|&it| self.is_awaited(it) && self.one_in(3)) {
            Some(address) => self.remove_address(address),
            None => Ok(()),
        }
    }

    /// Posts a bind, or the invalidation that a window of type 2 needs before its next.
    pub(super) fn post_bind(&mut self) -> Result<(), Wrecked> {
        let binds = |link: &Link<L>| link.kind == Kind::Rc && link.takes_sends();
        let (Some(any), Some(window), Some(region)) = (
            pick(&mut self.random, &self.links, binds),
            self.keys.some_window(&mut self.random),
            self.keys.some_region(&mut self.random),
        ) else {
            return Ok(());
        };
        // Two QPs would race, so a window's requests are queued on one at a time.
        let last =
            |(&id, link): (&Id, &'_ Link<L>)| Some((id, link.queued_for(window).last()?.clone()));
        let (queued, entry) = (self.links.iter().find_map(last), &self.keys.windows[&window]);
        let grant = match &queued {
            Some((_, Action::Bind { grant, .. })) => Some(grant.clone()),
            Some(_) => None,
            None => entry.grant.clone(),
        };
        let is_type_2 = entry.kind == WindowKind::Type2;
        let taken = grant.filter(|_| is_type_2);
        // Now and then a window of type 2 is bound while it is in use, which fails.
        let freed = taken.clone().filter(|_| !self.one_in(15));
        let id = queued.map(|(id, _)| id).or(freed.as_ref().map(|it| it.link)).unwrap_or(any);
        // A program cannot know that a window is free while a silent bind of it is outstanding.
        let is_unseen = |it: &Posted<L>| {
            matches!(it.action, Action::Bind { window: named, .. } if named == window)
                && !L::IS_SAFE
                && !it.signaled
                && it.status == Some(Status::Success)
        };
        let is_in_doubt = is_type_2 && self.links.values().flat_map(|it| &it.sends).any(is_unseen);
        if !self.links.get(&id).is_some_and(binds) || is_in_doubt && freed.is_none() {
            return Ok(());
        }
        let name = self.next_request(id);
        let action = if let Some(grant) = freed {
            post(
                self.links.get_mut(&id).unwrap().reliable(),
                Request::invalidate(grant.remote.rkey),
                name,
            )
            .unwrap();
            Action::Invalidate { window }
        } else {
            let Some(grant) = self.bind(id, name, window, region) else { return Ok(()) };
            self.keys.windows.get_mut(&window).unwrap().is_contested =
                taken.is_some_and(|it| it.link != id);
            Action::Bind { window, grant }
        };
        let loan = self.stock.lend(&[], 0);
        self.posted(id, name, action, loan);
        Ok(())
    }

    fn bind(&mut self, link: Id, name: (Id, bool), window: Id, region: Id) -> Option<Grant> {
        let is_type_1 = self.keys.windows[&window].kind == WindowKind::Type1;
        let start = self.random.usize(..WORDS);
        // A bind of no bytes frees a window of type 1.
        let is_empty = is_type_1 && self.one_in(8);
        let words: Range<usize> =
            start..if is_empty { start } else { self.random.usize(start + 1..=WORDS) };
        let access = self.some_rights();
        let access =
            if !is_type_1 && self.one_in(4) { access | Access::ZERO_BASED } else { access };

        let handle = self.keys.windows[&window].handle.as_ref().unwrap();
        let memory = self.keys.regions[&region].handle.as_ref().unwrap();
        let span = memory.span(8 * words.start, 8 * words.len()).unwrap();
        let qp = self.links.get_mut(&link).unwrap().reliable();
        if let Err(Rejected { error, .. }) = post(qp, Request::bind(handle, span, access), name) {
            // A window whose QP has gone is free only once its other binds are known to have ended.
            let is_flushed = |it: &Posted<L>| it.status != Some(Status::Success);
            let may_wait = !is_type_1 && naming(&self.links, window).any(is_flushed);
            assert!(may_wait && matches!(error, Error::InUse(_)), "a bind was refused: {error}");
            return None;
        }
        let remote = handle.remote();
        self.keys.issued += 1;
        self.counts.add("binds", 1);
        Some(Grant { remote, region, words, access, link, issued: self.keys.issued })
    }

    /// Has a client post the receive that a send may be waiting for.
    pub(super) fn unblock(&mut self) -> Result<(), Wrecked> {
        let has_room = |link: &Link<L>| {
            link.kind == Kind::Rc && link.state == State::Up && link.credits < RECEIVES
        };
        let Some(id) = pick(&mut self.random, &self.links, has_room) else { return Ok(()) };
        say!(self, "QP {id}: its client posts a receive");
        let link = self.links.get_mut(&id).unwrap();
        self.clients[link.client].receive(link.peer.as_mut().unwrap());
        link.credits += 1;
        self.counts.add("receives", 1);
        self.come_to_rest(RNR_WAIT);
        Ok(())
    }

    /// Lets the cards do all that they can, which takes no more than `time`.
    pub(super) fn come_to_rest(&mut self, time: Duration) {
        self.weather.pass(time);
        if self.run_requests() {
            self.weather.pass(FLUSH_WAIT);
        }
    }

    /// Does in the reference what the card has done by now, and tells whether a request failed.
    pub(super) fn run_requests(&mut self) -> bool {
        let (mut mail, mut has_failed) = ([const { Vec::new() }; 2], false);
        for link in self.links.values_mut() {
            while let Some(request) = link.sends.iter_mut().find(|it| it.status.is_none()) {
                let status = match &request.action {
                    _ if link.state != State::Up => Status::Flushed,
                    _ if self.is_held => break,
                    Action::Write => Status::Success,
                    Action::Send if link.credits == 0 => break,
                    Action::Send => {
                        link.credits -= 1;
                        Status::Success
                    }
                    Action::Datagram { client, .. } => {
                        mail[*client].push(request.id);
                        Status::Success
                    }
                    Action::Bind { window, grant } => self.keys.bind(*window, grant),
                    Action::Invalidate { window } => {
                        self.keys.set_grant(*window, None);
                        Status::Success
                    }
                };
                request.status = Some(status);
                if status == Status::WindowBind {
                    link.stop(State::Failed);
                    has_failed = true;
                }
            }
        }
        if mail.iter().any(|ids| !ids.is_empty()) {
            let mut came = self.clients.each_mut().map(|client| client.take_mail());
            came.iter_mut().chain(&mut mail).for_each(|ids| ids.sort_unstable());
            assert_eq!(came, mail, "each client should get its own datagrams");
            self.counts.add("datagrams checked", mail.concat().len() as u64);
        }
        has_failed
    }
}
