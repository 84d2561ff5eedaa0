// SPDX-License-Identifier: GPL-2.0

//! The verbs of an adapter.

use crate::{
    counters::Event,
    engine::Fabric,
    node::{Node, Panel},
    port::info,
    qp::{Context, Qp},
    reliable::MAX_MESSAGE,
    sma::{GUIDS, PKEYS},
};
use kernel::{
    list::List,
    prelude::*,
    rbtree::{Entry, RBTreeNode, RBTreeNodeReservation},
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};
use provider::{
    Activity, Attributes, Change, Description, Gid, Mad, Observer, PortAttributes, Provider,
    Queues, Service, State,
};

pub(crate) struct Adapter {
    pub(crate) fabric: Arc<Fabric>,
    pub(crate) index: u8,
    pub(crate) panel: Arc<Panel>,
    qps_created: Atomic<u32>,
}

impl Adapter {
    pub(crate) fn new(fabric: &Arc<Fabric>, index: u8) -> Result<Self> {
        Ok(Self {
            fabric: fabric.clone(),
            index,
            panel: fabric
                .with_subnet(|subnet| subnet.node(index).map(|node| node.panel.clone()))?,
            qps_created: Atomic::new(0),
        })
    }

    /// Calls `action` with the subnet locked.
    pub(crate) fn with_node<R>(&self, action: impl FnOnce(&mut Node) -> R) -> Result<R> {
        self.fabric
            .with_subnet(|subnet| subnet.node(self.index).map(action))
    }

    pub(crate) fn description(&self) -> Result<Description> {
        let settings = &self.fabric.settings;
        self.with_node(|node| Description {
            guid: node.identity.guid,
            text: node.identity.text,
            addressing: settings.addressing,
            gids: GUIDS,
            pkeys: PKEYS,
            max_requests: 1 << 15,
            max_completions: 1 << 22,
            max_send_sges: settings.send_sges,
            max_receive_sges: settings.receive_sges,
            max_inline: settings.inline_size,
            max_region_pages: 512,
            srq: settings.srq,
            checksum: settings.checksum,
        })
    }

    /// Each adapter has its own range, so that a consumer cannot mix up two ends unnoticed.
    fn next_qp_number(&self) -> u32 {
        const RANGE: u32 = 1 << 17;
        let serial = self.qps_created.fetch_add(1, Relaxed) % RANGE;
        (u32::from(self.index) + 1) * RANGE + serial
    }
}

impl Provider for Adapter {
    type Qp = Arc<Qp>;

    fn port(&self) -> Result<PortAttributes> {
        self.with_node(|Node { port, .. }| PortAttributes {
            state: port.get(info::STATE) as u8,
            physical_state: port.get(info::PHYSICAL_STATE) as u8,
            capabilities: port.get(info::CAPABILITIES) as u32,
            subnet_prefix: port.get(info::PREFIX),
            lid: port.lid(),
            lmc: port.get(info::LMC) as u8,
            sm_lid: port.get(info::SM_LID) as u16,
            sm_sl: port.get(info::SM_SL) as u8,
            subnet_timeout: port.get(info::SUBNET_TIMEOUT) as u8,
            max_mtu: port.get(info::MTU_SUPPORTED) as u8,
            active_mtu: port.get(info::MTU) as u8,
            active_width: port.get(info::WIDTH) as u8,
            active_speed: port.get(info::SPEED) as u8,
            virtual_lanes: port.get(info::LANES_SUPPORTED) as u8,
            pkey_violations: port.get(info::PKEY_VIOLATIONS) as u16,
            qkey_violations: port.get(info::QKEY_VIOLATIONS) as u16,
            max_message: MAX_MESSAGE as u32,
        })
    }

    fn change_capabilities(&self, set: u32, clear: u32) -> Result {
        self.with_node(|Node { port, .. }| {
            let mask = (port.get(info::CAPABILITIES) as u32 | set) & !clear;
            info::CAPABILITIES.set(&mut port.info, mask);
        })
    }

    fn gid(&self, index: usize) -> Result<Gid> {
        let index = u16::try_from(index)
            .ok()
            .filter(|&it| it < GUIDS)
            .ok_or(EINVAL)?;
        self.with_node(|node| node.gid(index))
    }

    fn pkey(&self, index: usize) -> Result<u16> {
        let index = u16::try_from(index)
            .ok()
            .filter(|&it| it < PKEYS)
            .ok_or(EINVAL)?;
        self.with_node(|node| node.identity.pkey(index))
    }

    fn answer(&self, mad: &mut Mad) -> bool {
        self.fabric
            .with_subnet(|subnet| subnet.answer_as_adapter(self.index, mad))
    }

    fn create_qp(&self, queues: Queues) -> Result<(u32, Arc<Qp>)> {
        let number = match queues.service() {
            Service::SubnetManagement => 0,
            Service::GeneralServices => 1,
            _ if self.panel.faults.create_qp.fires() => return Err(ENOMEM),
            _ => self.next_qp_number(),
        };
        let qp = Qp::new(self.index, number, queues)?;
        let room = RBTreeNodeReservation::new(GFP_KERNEL)?;
        self.with_node(|node| match node.qps.entry(number) {
            Entry::Occupied(_) => Err(EBUSY),
            Entry::Vacant(entry) => {
                entry.insert(Context::new(qp.clone()), room);
                Ok(())
            }
        })??;
        Ok((number, qp))
    }

    fn modify_qp(&self, qp: &Arc<Qp>, change: &Change<'_>) -> Result {
        let faults = &self.panel.faults;
        if change.resets() && faults.strike(&faults.reset_qp, Some(qp)) {
            return Err(EIO);
        }
        self.with_node(|node| -> Result {
            let context = node.context(qp)?;
            let state;
            (state, context.attributes) = change.apply(qp.state(), context.attributes)?;
            context.enter(state);
            Ok(())
        })??;
        // It may have requests to flush, or be waiting for a retry that will not come.
        let mut changed = List::new();
        qp.enlist(&mut changed);
        self.fabric.review(changed);
        Ok(())
    }

    fn query_qp(&self, qp: &Arc<Qp>) -> Result<(State, Attributes)> {
        self.with_node(|node| Ok((qp.state(), node.context(qp)?.attributes)))?
    }

    fn destroy_qp(&self, qp: &Arc<Qp>) {
        let _ = self.with_node(|node| {
            if let Some(mut context) = node.qps.remove(&qp.number) {
                context.enter(State::Reset);
            }
        });
        // If it is waiting, the engine still holds it.
        self.fabric.review(List::new());
    }

    fn attach(&self, qp: &Arc<Qp>, group: Gid, lid: u16) -> Result {
        let attachment = RBTreeNode::new((group, lid, qp.number), (), GFP_KERNEL)?;
        self.with_node(|node| drop(node.attachments.insert(attachment)))
    }

    fn detach(&self, qp: &Arc<Qp>, group: Gid, lid: u16) -> Result {
        self.with_node(|node| node.attachments.remove(&(group, lid, qp.number)))?
            .ok_or(EINVAL)
    }

    #[inline]
    fn admit_send(&self, qp: &Arc<Qp>) -> Result {
        let faults = &self.panel.faults;
        match qp.state() {
            State::Reset | State::Init | State::ReadyToReceive => Err(EINVAL),
            _ if faults.strike(&faults.post_send, Some(qp)) => Err(EIO),
            _ => Ok(()),
        }
    }

    #[inline]
    fn admit_receive(&self, qp: Option<&Arc<Qp>>) -> Result {
        let (faults, qp) = (&self.panel.faults, qp.map(|qp| &**qp));
        match qp.map(Qp::state) {
            Some(State::Reset) => Err(EINVAL),
            _ if faults.strike(&faults.post_receive, qp) => Err(EIO),
            _ => Ok(()),
        }
    }

    #[inline]
    fn sends_posted(&self, qp: &Arc<Qp>, count: usize) {
        if !qp.is_management() {
            self.panel.counters.count(Event::Doorbell);
            self.panel.counters.add(Event::SendRequest, count);
        }
        self.fabric.ring(qp);
    }

    #[inline]
    fn receives_posted(&self, qp: Option<&Arc<Qp>>, count: usize) {
        if !qp.is_some_and(|qp| qp.is_management()) {
            self.panel.counters.count(Event::ReceivePost);
            self.panel.counters.add(Event::ReceiveRequest, count);
        }
        if let Some(qp) = qp.filter(|qp| qp.state() == State::Error) {
            self.fabric.ring(qp);
        }
    }
}

impl Observer for Adapter {
    fn observe(&self, activity: Activity) {
        let counters = &self.panel.counters;
        match activity {
            Activity::Poll => counters.count(Event::Poll),
            Activity::EmptyPoll => counters.count(Event::EmptyPoll),
            Activity::Arm => counters.count(Event::Arm),
            Activity::LateInterrupt => counters.count(Event::Interrupt),
            Activity::TimerExpired(spent) => self.fabric.account_timer(spent),
            Activity::AhCreated => counters.count(Event::AhCreated),
            Activity::AhDestroyed => counters.count(Event::AhDestroyed),
            Activity::RegionCreated => counters.count(Event::RegionCreated),
            Activity::RegionDestroyed => counters.count(Event::RegionDestroyed),
            Activity::Registered { remote } => {
                counters.count(Event::Registration);
                counters.count(Event::ValidKey);
                counters.add(Event::ValidRemoteKey, remote.into());
            }
            Activity::Invalidated => counters.count(Event::Invalidation),
            Activity::Revoked { remote } => {
                counters.subtract(Event::ValidKey, 1);
                counters.subtract(Event::ValidRemoteKey, remote.into());
            }
        }
    }
}
