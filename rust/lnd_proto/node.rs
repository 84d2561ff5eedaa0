// SPDX-License-Identifier: GPL-2.0

//! A whole node: the transport, the services that peers can count on, and its clients' jobs.

mod calls;
mod gangs;
mod jobs;
mod services;
mod stripes;

use gangs::Gangs;
use jobs::Job;
use services::Services;
use stripes::Striped;

use crate::{
    arena::{Arena, Key},
    bench,
    control::{Client, NetworkStatus, PeerStatus},
    fabric::{Fabric, Instant},
    gang::{Fault, MemberId},
    pool::{Pool, Span},
    selftest::{client, server, Wire},
    transport::{Done, Offer, Operation, Receipt, Transport},
    tunables::Tunables,
    wire::Incarnation,
    Error, Nid,
};

/// The buffers that all peers together can make a network hold. Its own jobs can have as much.
pub const MAX_BUFFER_BYTES: usize = 1 << 30;

/// Whose an operation is.
#[derive(Clone, Copy)]
enum Tag {
    /// A peer's, with the pattern that a PUT should have.
    Served {
        seed: u64,
    },
    Own(Own),
    /// The request of one of our `lnet_selftest` calls.
    Call(client::Step),
    /// The peer's PUT or GET for such a call.
    Callback(client::Step),
    /// A part of a peer's call.
    Serving(server::Step),
    /// A gang's, with its owner's name for it.
    Member {
        member: MemberId,
        token: u64,
    },
}

/// An operation of a job's, or else of the application's.
#[derive(Clone, Copy)]
struct Own {
    job: Option<Key>,
    /// Its number in the job, or the application's name for it.
    token: u64,
    /// Whether the scheduler must hear of its end.
    is_counted: bool,
}

impl Own {
    fn of(job: Option<Key>, token: u64) -> Self {
        Self {
            job,
            token,
            is_counted: false,
        }
    }
}

impl From<client::Step> for Tag {
    fn from(step: client::Step) -> Self {
        Self::Call(step)
    }
}

impl From<server::Step> for Tag {
    fn from(step: server::Step) -> Self {
        Self::Serving(step)
    }
}

/// What a program adds to its node. `()` adds nothing.
pub trait Application<F: Fabric> {
    /// Whether the peer may connect.
    fn admits(&mut self, _peer: Nid) -> bool {
        true
    }

    /// The span for a PUT or GET that the node does not serve itself, and a token for
    /// [`Self::finished`]. The span may come from `pool`, and then goes back by [`Node::recycle`].
    fn offer(&mut self, _: &Offer, _pool: &mut Pool<F>) -> Result<(Span<F::Buffer>, u64), Error> {
        Err(Error::NoMatch)
    }

    /// Takes the end of such a request, or of an operation of the application's.
    fn finished<C: Client>(&mut self, _: Done<F::Buffer, u64>, _: &mut Node<F, C>) {}

    /// The transfer of that number for a member of a gang from [`Node::open_gang`], which can start
    /// now, and a token for [`Self::finished`]. An error ends the gang.
    fn next_transfer(
        &mut self,
        _gang: u64,
        _member: usize,
        _number: u64,
    ) -> Result<(Operation, Span<F::Buffer>, u64), Error> {
        Err(Error::Cancelled)
    }

    /// Takes the end of such a gang, which comes after that of all its transfers.
    fn gang_ended<C: Client>(&mut self, _gang: u64, _: Result<(), Fault>, _: &mut Node<F, C>) {}
}

impl<F: Fabric> Application<F> for () {}

/// One NID on one network. `C` is where its reports go.
pub struct Node<F: Fabric, C> {
    served_pool: Pool<F>,
    own_pool: Pool<F>,
    transport: Transport<F, Tag>,
    gangs: Gangs<F>,
    jobs: Arena<F, Job<C>>,
    striped: Arena<F, Striped<F, C>>,
    progress_due: Option<Instant>,
    caller: client::Client<F>,
    server: Option<server::Server<F>>,
}

fn retagged<B, T, U>(done: Done<B, T>, tag: U) -> Done<B, U> {
    Done {
        tag,
        peer: done.peer,
        outcome: done.outcome,
        span: done.span,
        receipt: done.receipt,
    }
}

impl<F: Fabric, C: Client> Node<F, C> {
    /// Starts the node `me`, whose stamp is not zero and differs from that of its last run.
    pub fn new(fabric: F, me: Incarnation, tunables: Tunables) -> Self {
        Self {
            served_pool: Pool::new(MAX_BUFFER_BYTES),
            own_pool: Pool::new(MAX_BUFFER_BYTES),
            transport: Transport::new(fabric, me, tunables),
            gangs: Default::default(),
            jobs: Arena::default(),
            striped: Arena::default(),
            progress_due: None,
            caller: client::Client::new(me.stamp),
            server: tunables.selftest.then(server::Server::new),
        }
    }

    /// What it runs on.
    pub fn fabric(&self) -> &F {
        self.transport.fabric()
    }

    /// The same, to change.
    pub fn fabric_mut(&mut self) -> &mut F {
        self.transport.fabric_mut()
    }

    fn now(&self) -> Instant {
        self.fabric().now()
    }

    /// Does a batch of what can be done, and says when the next turn is due if the fabric has no
    /// news: at zero, if at once. A turn must also follow whatever starts an operation.
    pub fn turn(&mut self, application: &mut impl Application<F>) -> Option<Instant> {
        let now = self.now();
        if !self.gangs.is_empty() {
            self.gangs.advance(now);
        }
        self.transport.tick_if_due(now);
        self.transport.poll(&mut Services {
            me: self.transport.me().nid,
            pool: &mut self.served_pool,
            caller: &mut self.caller,
            server: self.server.as_mut(),
            application,
        });
        if !self.gangs.is_empty() {
            // Before a lone transfer that has failed can dial its peer again, and so hide the loss.
            self.review_gangs();
        }
        self.deliver(application);
        self.run_calls();
        self.report_progress(now);
        let own_alarm = match self.gangs.is_empty() {
            true => self.progress_due,
            false => self.run_gangs(application),
        };
        self.transport.flush();

        if self.transport.has_done() {
            return Some(Instant::ZERO);
        }
        if self.transport.is_idle() {
            self.served_pool.trim();
            self.own_pool.trim();
            if let Some(server) = &mut self.server {
                server.trim();
            }
            self.gangs.trim();
        }
        let alarms = [self.transport.alarm(), own_alarm];
        alarms.into_iter().flatten().min()
    }

    fn deliver(&mut self, application: &mut impl Application<F>) {
        while let Some(done) = self.transport.next_done() {
            self.dispatch(done, application);
        }
    }

    #[inline(always)]
    fn dispatch(&mut self, done: Done<F::Buffer, Tag>, application: &mut impl Application<F>) {
        match done.tag {
            Tag::Member { member, token } => {
                self.member_finished((member, token), done, application)
            }
            Tag::Served { seed } => {
                if let (Some(receipt), Ok(len), Some(sink)) =
                    (done.receipt, done.outcome, &done.span)
                {
                    self.acknowledge(receipt, bench::right_bytes(sink.bytes(), len, seed));
                }
                self.served_pool.give(done.span);
            }
            Tag::Own(own) => {
                if own.is_counted {
                    self.gangs.lone_finished(done.peer);
                }
                match own.job {
                    Some(job) => self.job_finished(job, own.token, done.outcome, done.span),
                    None => application.finished(retagged(done, own.token), self),
                }
            }
            Tag::Call(step) | Tag::Callback(step) => {
                let pool = match done.tag {
                    Tag::Call(_) => &mut self.own_pool,
                    _ => &mut self.served_pool,
                };
                let done = retagged(done, step);
                self.caller.finished(&done);
                pool.give(done.span);
            }
            Tag::Serving(step) => {
                let (transport, pool) = (&mut self.transport, &mut self.served_pool);
                match &mut self.server {
                    Some(it) => it.finished(retagged(done, step), &mut Wire { transport, pool }),
                    None => pool.give(done.span),
                }
            }
        }
    }

    /// Starts an operation of the application's. One that cannot start is done at once.
    #[must_use = "an operation that is done at once is not reported again"]
    pub fn start(
        &mut self,
        peer: Nid,
        operation: Operation,
        span: Span<F::Buffer>,
        token: u64,
    ) -> Option<Done<F::Buffer, u64>> {
        self.tell_gangs_the_time();
        let refused = gangs::start_lone(
            (&mut self.gangs, &mut self.transport),
            peer,
            (operation, span),
            Own::of(None, token),
        )?;
        Some(retagged(refused, token))
    }

    /// Tells the sender of a PUT how many bytes were accepted.
    pub fn acknowledge(&mut self, receipt: Receipt, accepted: u32) {
        self.transport.acknowledge(receipt, accepted);
    }

    /// Takes back a span from the pool of [`Application::offer`].
    pub fn recycle(&mut self, span: Option<Span<F::Buffer>>) {
        self.served_pool.give(span);
    }

    /// Closes every connection, and reports the end of all that was under way. The application must
    /// start nothing more.
    pub fn shut_down(&mut self, application: &mut impl Application<F>) {
        self.each_run(|_, run| run.stop(Error::ShutDown));
        self.server = None;
        loop {
            self.gangs.fail_all(Error::ShutDown);
            self.run_gangs(application);
            self.transport.shut_down();
            if !self.tend_calls(self.now()) && !self.transport.has_done() && self.gangs.is_empty() {
                return;
            }
            self.deliver(application);
        }
    }

    /// Its state and settings, but for the interface, which it does not know.
    pub fn status(&self) -> NetworkStatus {
        let (nid, tunables) = (self.transport.me().nid, self.transport.tunables());
        let (peers, connections, refusals) = self.transport.census();
        NetworkStatus {
            net: nid.network().unwrap_or_default(),
            nid,
            interface: Default::default(),
            service: tunables.service,
            credits: tunables.credits,
            peer_credits: tunables.peer_credits,
            peer_credits_hiw: tunables.peer_credits_hiw,
            map_on_demand: tunables.map_on_demand,
            max_frags: tunables.max_frags(),
            concurrent_sends: tunables.concurrent_sends,
            conns_per_peer: tunables.conns_per_peer,
            timeout: tunables.timeout.as_secs(),
            keepalive: tunables.keepalive.map(|it| it.as_secs()),
            selftest: tunables.selftest,
            peers,
            connections,
            refusals,
            buffer_bytes: (self.served_pool.bytes() + self.own_pool.bytes()) as u64,
        }
    }

    /// The peers from `first` on, in order.
    pub fn peers(&self, first: Nid) -> impl Iterator<Item = PeerStatus> + '_ {
        self.transport.peers(first)
    }
}
