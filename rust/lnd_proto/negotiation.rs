// SPDX-License-Identifier: GPL-2.0

//! Agreeing on a queue depth and a number of fragments.
//!
//! A listener refuses an offer above its limit, and names the limit. The initiator tries again,
//! but only downward, so the exchange always ends.

use crate::{
    tunables::{Tunables, MIN_QUEUE_DEPTH},
    wire::{Reason, Reject, Terms},
    Error, Violation,
};

/// A node's limits, which are also its first offer.
pub fn limits(tunables: &Tunables) -> Terms {
    Terms {
        queue_depth: tunables.peer_credits,
        max_frags: tunables.max_frags(),
    }
}

/// A listener's objection to an offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Objection {
    /// What to tell the initiator.
    pub reason: Reason,
    /// What to tell the administrator, if no lower offer can succeed.
    pub error: Option<Error>,
}

/// Whether a listener can accept `offer`.
pub fn judge(tunables: &Tunables, offer: Terms) -> Result<(), Objection> {
    let ours = limits(tunables);
    let (reason, error) = if offer.queue_depth > ours.queue_depth {
        (Reason::QUEUE_DEPTH, None)
    } else if offer.queue_depth < MIN_QUEUE_DEPTH {
        (Reason::QUEUE_DEPTH, Some(unequal_depths(ours, offer)))
    } else if offer.max_frags > ours.max_frags {
        (Reason::FRAGMENTS, None)
    } else if offer.max_frags == 0 {
        (Reason::FATAL, Some(Violation::Terms.into()))
    } else if offer.max_frags < ours.max_frags && !tunables.negotiates_fragments() {
        (Reason::FRAGMENTS, Some(we_insist(ours, offer)))
    } else {
        return Ok(());
    };
    Err(Objection { reason, error })
}

/// What an initiator offers after `offer` has met `reject`.
pub fn next_offer(tunables: &Tunables, offer: Terms, reject: &Reject) -> Result<Terms, Error> {
    let (theirs, mut next) = (reject.limits, offer);
    let refused = |why| Err(Error::Refused { why });
    match reject.reason {
        Reason::RACE | Reason::STALE => (),
        Reason::QUEUE_DEPTH => {
            if !(MIN_QUEUE_DEPTH..offer.queue_depth).contains(&theirs.queue_depth) {
                return Err(unequal_depths(offer, theirs));
            }
            next.queue_depth = theirs.queue_depth;
        }
        Reason::FRAGMENTS => {
            if theirs.max_frags == 0 {
                return Err(Violation::Terms.into());
            }
            if theirs.max_frags >= offer.max_frags {
                return Err(Error::PeerInsistsOnFragments {
                    ours: offer.max_frags,
                    theirs: theirs.max_frags,
                });
            }
            if !tunables.negotiates_fragments() {
                return Err(we_insist(offer, theirs));
            }
            next.max_frags = theirs.max_frags;
        }
        Reason::NO_RESOURCES => return refused("the peer is out of memory or connections"),
        Reason::VERSION => return refused("the peer speaks another version"),
        Reason::NOT_READY => return refused("the peer's network is still starting"),
        _ => return refused("the peer has another NID or network, or does not allow this node"),
    }
    Ok(next)
}

/// Whether an initiator can work with what the listener has `granted`.
pub fn confirm(tunables: &Tunables, offer: Terms, granted: Terms) -> Result<(), Error> {
    if granted.queue_depth > offer.queue_depth
        || !(1..=offer.max_frags).contains(&granted.max_frags)
    {
        Err(Violation::Terms.into())
    } else if granted.queue_depth < MIN_QUEUE_DEPTH {
        Err(unequal_depths(offer, granted))
    } else if granted.max_frags < offer.max_frags && !tunables.negotiates_fragments() {
        Err(we_insist(offer, granted))
    } else {
        Ok(())
    }
}

fn unequal_depths(ours: Terms, theirs: Terms) -> Error {
    Error::QueueDepth {
        ours: ours.queue_depth,
        theirs: theirs.queue_depth,
    }
}

fn we_insist(ours: Terms, theirs: Terms) -> Error {
    Error::WeInsistOnFragments {
        ours: ours.max_frags,
        theirs: theirs.max_frags,
    }
}
