// SPDX-License-Identifier: GPL-2.0

//! The LND's tunables, and every row of its negotiation.

use kernel::prelude::*;
use lnd_proto::{
    control::Settings,
    negotiation::{confirm, judge, limits, next_offer},
    tunables::Tunables,
    wire::{Reason, Reject, Terms},
    Error,
};

const UNSET: Option<i32> = None;

fn node(peer_credits: i32, map_on_demand: Option<i32>) -> Tunables {
    Tunables::new(&Settings {
        peer_credits: Some(peer_credits),
        map_on_demand,
        ..Default::default()
    })
}

fn terms(queue_depth: u16, max_frags: u16) -> Terms {
    Terms {
        queue_depth,
        max_frags,
    }
}

fn reject(reason: Reason, limits: Terms) -> Reject {
    Reject {
        reason,
        stamp: 1,
        limits,
    }
}

/// The terms that `dialler` reaches with `listener`, and the rejections on the way.
fn negotiate(dialler: Tunables, listener: Tunables) -> Result<(Terms, u32), Error> {
    let (mut offer, mut rejections) = (limits(&dialler), 0);
    while let Err(objection) = judge(&listener, offer) {
        offer = next_offer(
            &dialler,
            offer,
            &reject(objection.reason, limits(&listener)),
        )?;
        rejections += 1;
    }
    confirm(&dialler, offer, offer).map(|()| (offer, rejections))
}

#[kunit_tests(lnd_rs_tunables)]
mod tunables {
    use super::*;

    #[test]
    fn the_defaults_are_those_of_lustre() {
        let it = Tunables::new(&Settings::default());
        assert_eq!((it.service, it.credits, it.conns_per_peer), (987, 256, 1));
        assert_eq!((limits(&it), it.concurrent_sends), (terms(8, 257), 8));
        assert_eq!((it.peer_credits_hiw, it.timeout.as_secs()), (4, 50));
        assert_eq!(it.keepalive.map(|it| it.as_secs()), Some(100));
        assert_eq!(it.connect_timeout().as_millis(), 12_500);
        assert!(!it.selftest);
    }

    #[test]
    fn map_on_demand_counts_fragments_and_sets_concurrent_sends() {
        let cases = [
            (UNSET, 257, 8),
            (Some(-1), 257, 8),
            (Some(0), 256, 8),
            (Some(1), 2, 16),
            (Some(2), 2, 16),
            (Some(32), 32, 16),
            (Some(33), 33, 8),
            (Some(256), 256, 8),
            (Some(257), 257, 8),
            (Some(258), 257, 8),
            (Some(i32::MAX), 257, 8),
        ];
        for (given, fragments, sends) in cases {
            let it = node(8, given);
            assert_eq!((it.max_frags(), it.concurrent_sends), (fragments, sends));
            assert_eq!(it.negotiates_fragments(), given != Some(0));
        }
    }

    #[test]
    fn concurrent_sends_is_within_half_and_twice_peer_credits() {
        for (given, effective) in [
            (i32::MIN, 32),
            (0, 32),
            (1, 8),
            (9, 9),
            (33, 32),
            (i32::MAX, 32),
        ] {
            let it = Tunables::new(&Settings {
                peer_credits: Some(16),
                map_on_demand: Some(4),
                concurrent_sends: Some(given),
                ..Default::default()
            });
            assert_eq!(it.concurrent_sends, effective);
        }
        assert_eq!(node(128, UNSET).concurrent_sends_at(8), 16);
    }

    #[test]
    fn peer_credits_is_capped_by_credits() {
        let cases = [
            (128, 64, 64),
            (64, 128, 64),
            (999, 999, 255),
            (1, 256, 4),
            (8, 1, 4),
            (-1, -1, 8),
        ];
        for (peer_credits, credits, effective) in cases {
            let it = Tunables::new(&Settings {
                peer_credits: Some(peer_credits),
                credits: Some(credits),
                peer_credits_hiw: Some(i32::MAX),
                ..Default::default()
            });
            assert_eq!(
                (it.peer_credits, it.peer_credits_hiw),
                (effective, effective - 1)
            );
        }
    }
}

#[kunit_tests(lnd_rs_negotiation)]
mod negotiation {
    use super::*;

    #[test]
    fn a_listener_refuses_what_is_above_its_limits() {
        let cases = [
            (Some(32), terms(17, 33), Some(Reason::QUEUE_DEPTH)),
            (Some(32), terms(16, 33), Some(Reason::FRAGMENTS)),
            (Some(32), terms(16, 32), None),
            (Some(32), terms(4, 1), None),
            (Some(32), terms(3, 32), Some(Reason::QUEUE_DEPTH)),
            (Some(32), terms(16, 0), Some(Reason::FATAL)),
            (UNSET, terms(8, 257), None),
            (UNSET, terms(8, 258), Some(Reason::FRAGMENTS)),
            (Some(0), terms(8, 257), Some(Reason::FRAGMENTS)),
            (Some(0), terms(8, 256), None),
            (Some(0), terms(8, 255), Some(Reason::FRAGMENTS)),
        ];
        for (map_on_demand, offer, reason) in cases {
            let objection = judge(&node(16, map_on_demand), offer).err();
            assert_eq!(objection.map(|it| it.reason), reason);
        }
    }

    #[test]
    fn every_pair_of_settings_ends_as_the_rule_says() {
        let settings = [UNSET, Some(0), Some(1), Some(32), Some(255), Some(256)];
        let nodes = || settings.iter().flat_map(|&it| [node(8, it), node(32, it)]);
        for (dialler, listener) in nodes().flat_map(|one| nodes().map(move |other| (one, other))) {
            let (ours, theirs) = (dialler.max_frags(), listener.max_frags());
            let depth = dialler.peer_credits.min(listener.peer_credits);
            let rejections = u32::from(depth < dialler.peer_credits) + u32::from(theirs < ours);
            let expected = match (dialler.map_on_demand, listener.map_on_demand) {
                (Some(0), _) if theirs < ours => Err(Error::WeInsistOnFragments { ours, theirs }),
                (_, Some(0)) if ours < theirs => {
                    Err(Error::PeerInsistsOnFragments { ours, theirs })
                }
                _ => Ok((terms(depth, ours.min(theirs)), rejections)),
            };
            assert_eq!(negotiate(dialler, listener), expected);
        }
    }

    #[test]
    fn an_initiator_retries_only_downward() {
        let (it, offer) = (node(16, UNSET), terms(16, 64));
        let after = |reason, limits| next_offer(&it, offer, &reject(reason, limits)).ok();
        assert_eq!(after(Reason::QUEUE_DEPTH, terms(8, 2)), Some(terms(8, 64)));
        assert_eq!(after(Reason::FRAGMENTS, terms(8, 2)), Some(terms(16, 2)));
        for limits in [terms(16, 64), terms(17, 65), terms(0, 0), terms(3, 64)] {
            assert_eq!(after(Reason::QUEUE_DEPTH, limits), None);
            assert_eq!(after(Reason::FRAGMENTS, limits), None);
        }
        for number in (0..=u8::MAX).filter(|it| ![6, 7].contains(it)) {
            let expected = [1, 5].contains(&number).then_some(offer);
            assert_eq!(after(Reason(number), terms(8, 2)), expected);
        }
    }

    #[test]
    fn an_acceptance_may_be_lower_than_the_offer_but_not_higher() {
        let cases = [
            (UNSET, terms(8, 32), true),
            (UNSET, terms(17, 256), false),
            (UNSET, terms(16, 257), false),
            (UNSET, terms(3, 256), false),
            (UNSET, terms(16, 0), false),
            (Some(0), terms(8, 256), true),
            (Some(0), terms(16, 255), false),
        ];
        for (map_on_demand, granted, is_usable) in cases {
            let confirmed = confirm(&node(16, map_on_demand), terms(16, 256), granted);
            assert_eq!(confirmed.is_ok(), is_usable);
        }
    }
}
