// SPDX-License-Identifier: GPL-2.0

//! What a fabric shares with its links: the descriptors that it waits on, and who has news.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, VecDeque},
    os::fd::AsFd,
    rc::Rc,
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
};
use verbs::{Domain, cm};

use crate::{Nid, TransferError};

/// The tokens that are not a link's.
pub(crate) const MANAGER: usize = 0;
pub(crate) const INTERRUPT: usize = 1;

/// Peers can cause complaints, so only this many are passed on in each interval.
const COMPLAINTS: u32 = 10;
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(5);

/// What has arrived for a link.
#[derive(Default)]
pub(crate) struct Inbox {
    /// The protocol's name for the link, once it has one.
    pub(crate) number: Cell<Option<usize>>,
    pub(crate) events: RefCell<VecDeque<cm::Event>>,
    pub(crate) has_fired: Cell<bool>,
}

pub(crate) struct Hub {
    pub(crate) epoll: Epoll,
    /// For all links whose windows are tied to their connection, so that they share registrations.
    pub(crate) domain: Rc<Domain>,
    pub(crate) inboxes: RefCell<HashMap<usize, Rc<Inbox>>>,
    pub(crate) news: RefCell<Vec<usize>>,
    pub(crate) complaints: RefCell<Vec<(Nid, TransferError)>>,
    /// When the interval began, and how many there have been in it.
    complained: Cell<(Instant, u32)>,
    last_token: Cell<usize>,
}

impl Hub {
    pub(crate) fn new(domain: Rc<Domain>) -> Result<Self, Errno> {
        Ok(Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            domain,
            inboxes: RefCell::default(),
            news: RefCell::default(),
            complaints: RefCell::default(),
            complained: Cell::new((Instant::now(), 0)),
            last_token: Cell::new(INTERRUPT),
        })
    }

    /// Closing the descriptor undoes this.
    pub(crate) fn watch(&self, fd: impl AsFd, token: usize) -> Result<(), Errno> {
        let mut flags = EpollFlags::EPOLLIN;
        flags.set(EpollFlags::EPOLLONESHOT, token == INTERRUPT);
        self.epoll.add(fd, EpollEvent::new(flags, token as u64))
    }

    pub(crate) fn open_inbox(&self) -> (usize, Rc<Inbox>) {
        let (token, inbox) = (self.last_token.get() + 1, Rc::<Inbox>::default());
        self.last_token.set(token);
        self.inboxes.borrow_mut().insert(token, inbox.clone());
        (token, inbox)
    }

    pub(crate) fn announce(&self, inbox: &Inbox) {
        self.news.borrow_mut().extend(inbox.number.get());
    }

    /// Puts something in a link's inbox, if the link is still there.
    pub(crate) fn deliver(&self, token: usize, put: impl FnOnce(&Inbox)) {
        if let Some(inbox) = self.inboxes.borrow().get(&token) {
            put(inbox);
            self.announce(inbox);
        }
    }

    pub(crate) fn complain(&self, peer: Nid, error: TransferError) {
        let (since, count) = match self.complained.get() {
            (since, _) if since.elapsed() > COMPLAINT_INTERVAL => (Instant::now(), 0),
            current => current,
        };
        if count < COMPLAINTS {
            self.complained.set((since, count + 1));
            self.complaints.borrow_mut().push((peer, error));
        }
    }
}
