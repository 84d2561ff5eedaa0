// SPDX-License-Identifier: GPL-2.0

//! The scheduler's place: between whoever starts transfers and the transport, which sends its own
//! answers and credits without asking.

use super::{retagged, Application, Node, Own, Tag};
use crate::{
    arena::Key,
    control::{Client, GangStatus},
    fabric::{Fabric, Instant, Memory},
    gang::{Admission, Fault, GangId, Kind, MemberId, Plan, Scheduler, Ticket},
    pool::Span,
    transport::{Done, Operation, Transport},
    wire::MAX_PAYLOAD,
    Error, Nid,
};

type Transfer<B> = (Operation, Span<B>);

pub(super) enum Owner<B> {
    /// The transfer is here until it starts.
    Lone(Nid, Own, Option<Transfer<B>>),
    /// A striped load, and the stripe that is the gang's first member.
    Stripes(Key, usize),
    Application(u64),
}

pub(super) type Gangs<F> = Scheduler<F, Owner<<F as Memory>::Buffer>>;

/// Starts a lone transfer, as [`Transport::start`] does, or has it take its turn.
#[inline(always)]
pub(super) fn start_lone<F: Fabric>(
    (gangs, transport): (&mut Gangs<F>, &mut Transport<F, Tag>),
    peer: Nid,
    (operation, span): Transfer<F::Buffer>,
    mut own: Own,
) -> Option<Done<F::Buffer, Tag>> {
    if !gangs.is_empty() {
        match gangs.admit(peer, span.size()) {
            Admission::Free => (),
            Admission::Counted => own.is_counted = true,
            Admission::Deferred => return defer((gangs, transport), peer, (operation, span), own),
        }
    }
    let refused = transport.start(peer, operation, span, Tag::Own(own))?;
    if own.is_counted {
        gangs.lone_finished(peer);
    }
    Some(refused)
}

#[cold]
#[inline(never)]
fn defer<F: Fabric>(
    (gangs, transport): (&mut Gangs<F>, &mut Transport<F, Tag>),
    peer: Nid,
    transfer: Transfer<F::Buffer>,
    own: Own,
) -> Option<Done<F::Buffer, Tag>> {
    let plan = Plan {
        transfer_size: transfer.1.size(),
        ..Plan::default()
    };
    let owner = Owner::Lone(peer, own, Some(transfer));
    match gangs.open(
        (plan, Kind::Lone),
        &[(peer, 1)],
        |it| transport.reach(it),
        owner,
    ) {
        Ok(gang) => gangs.drive(gang, 0, 1).and(None),
        Err((fault, owner)) => owner.unstarted(fault.error),
    }
}

impl<B> Owner<B> {
    /// The end of a lone transfer that has not started.
    fn unstarted(self, error: Error) -> Option<Done<B, Tag>> {
        match self {
            Self::Lone(peer, own, transfer) => {
                Some(Done::refused(Tag::Own(own), peer, transfer?.1, error))
            }
            _ => None,
        }
    }
}

impl<F: Fabric, C: Client> Node<F, C> {
    /// Makes a gang whose members each have so many transfers for a peer, and dials those peers.
    /// [`Application::next_transfer`] supplies the transfers, once every member has been
    /// [driven](Self::drive).
    pub fn open_gang(
        &mut self,
        plan: Plan,
        members: &[(Nid, u64)],
        token: u64,
    ) -> Result<GangId, Fault> {
        self.open((plan, Kind::Planned), members, Owner::Application(token))
    }

    pub(super) fn open(
        &mut self,
        plan: (Plan, Kind),
        members: &[(Nid, u64)],
        owner: Owner<F::Buffer>,
    ) -> Result<GangId, Fault> {
        if plan.0.transfer_size > MAX_PAYLOAD {
            return Err(Error::TOO_LONG.into());
        }
        let opened = self
            .gangs
            .open(plan, members, |it| self.transport.reach(it), owner);
        opened.map_err(|it| it.0)
    }

    /// Says that so many more of a member's transfers are ready, or with `u64::MAX` that all are.
    pub fn drive(&mut self, gang: GangId, member: usize, transfers: u64) {
        self.tell_gangs_the_time();
        self.gangs.drive(gang, member, transfers);
    }

    /// For whatever may start a transfer between turns.
    pub(super) fn tell_gangs_the_time(&mut self) {
        if !self.gangs.is_empty() {
            self.gangs.advance(self.now());
        }
    }

    /// Has a gang start nothing more, and end once what is under way has.
    pub fn cancel_gang(&mut self, gang: GangId) {
        self.gangs.cancel(gang);
    }

    /// The gangs from a place in their table on, each with its place.
    pub fn gangs(&self, first: u32) -> impl Iterator<Item = (u32, GangStatus)> + '_ {
        let gangs = self.gangs.list(first);
        gangs.filter_map(|(place, gang)| Some((place, self.gangs.status(gang)?)))
    }

    /// Tells the scheduler of the connections that have come or gone.
    pub(super) fn review_gangs(&mut self) {
        if self.transport.take_changed() {
            self.gangs.review(|peer| self.transport.slots(peer));
        }
    }

    /// Starts what may start, and reports the gangs that have ended. Returns when they or the jobs
    /// next need a turn.
    #[inline(never)]
    pub(super) fn run_gangs(&mut self, application: &mut impl Application<F>) -> Option<Instant> {
        self.review_gangs();
        loop {
            while let Some(ticket) = self.gangs.next_ticket() {
                self.redeem(ticket, application);
            }
            match self.gangs.next_ended() {
                Some((Owner::Stripes(job, _), outcome)) => drop(self.stripes_ended(job, outcome)),
                Some((Owner::Application(token), outcome)) => {
                    application.gang_ended(token, outcome, self)
                }
                Some((lone, outcome)) => {
                    if let Some(done) = outcome.err().and_then(|it| lone.unstarted(it.error)) {
                        self.pass_on(done, application);
                    }
                }
                None => {
                    return self
                        .gangs
                        .alarm()
                        .into_iter()
                        .chain(self.progress_due)
                        .min()
                }
            }
        }
    }

    fn redeem(&mut self, ticket: Ticket, application: &mut impl Application<F>) {
        let Ticket {
            member,
            peer,
            number,
        } = ticket;
        let transfer = match self.gangs.owner(member) {
            Some((Owner::Lone(.., transfer), _)) => transfer
                .take()
                .map(|(operation, span)| Ok((operation, span, 0))),
            Some((&mut Owner::Stripes(job, first), index)) => {
                self.next_of_stripe(job, first + index)
            }
            Some((Owner::Application(token), index)) => {
                Some(application.next_transfer(*token, index, number))
            }
            None => None,
        };
        match transfer.unwrap_or(Err(Error::Cancelled)) {
            Ok((operation, span, token)) => {
                if let Some(done) =
                    self.transport
                        .start(peer, operation, span, Tag::Member { member, token })
                {
                    self.pass_on(done, application);
                }
            }
            Err(error) => drop(self.gangs.finished(member, Err(error))),
        }
    }

    /// Keeps the copies of `dispatch` to two.
    #[inline(never)]
    fn pass_on(&mut self, done: Done<F::Buffer, Tag>, application: &mut impl Application<F>) {
        self.dispatch(done, application);
    }

    /// Takes in the end of a member's transfer.
    #[inline(never)]
    pub(super) fn member_finished(
        &mut self,
        (member, token): (MemberId, u64),
        done: Done<F::Buffer, Tag>,
        application: &mut impl Application<F>,
    ) {
        let own = match self.gangs.owner(member) {
            Some((Owner::Lone(_, own, _), _)) => *own,
            Some((Owner::Application(_), _)) | None => Own::of(None, token),
            Some((&mut Owner::Stripes(job, first), index)) => {
                let outcome = self.stripe_finished(job, first + index, retagged(done, token));
                self.gangs.finished(member, outcome);
                return;
            }
        };
        self.gangs.finished(member, done.outcome.map(drop));
        self.pass_on(retagged(done, Tag::Own(own)), application);
    }
}
