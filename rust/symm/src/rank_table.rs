//! Rank tables: ranks that know each other, any of which can form a team.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use pinhold_ipc::fd_passing::{self, Message};

use crate::control_block::MOST_MEMBERS;
use crate::endpoint::Endpoint;
use crate::error::{Error, Result, ranks};
use crate::peer::Peer;
use crate::rank_info::{self, RankInfo};
use crate::store::Store;
use crate::team::Team;
use crate::wait::Wait;

const CALL: &str = "init";
const PER_NODE: &str =
    "Symmetric memory works within a node: use pinhold.symm.init_per_node, or a group on one node";

/// A rank's nonce, and unless it is this one, its peer.
type Rank = (u64, Option<Arc<Peer>>);

fn digest<'a>(ranks: impl Iterator<Item = &'a Rank>, purpose: &str) -> u64 {
    let mut digest = DefaultHasher::new();
    ranks.for_each(|(nonce, _)| nonce.hash(&mut digest));
    purpose.hash(&mut digest);
    digest.finish()
}

/// The ranks of one node that have met in a store.
pub struct RankTable {
    ranks: Vec<Rank>,
    rank: usize,
    endpoint: Arc<Endpoint>,
}

impl RankTable {
    /// Meets all `size` ranks, and also returns the team of them all.
    pub fn assemble(
        endpoint: &Arc<Endpoint>,
        store: &mut dyn Store,
        rank: usize,
        size: usize,
        wait: &mut Wait,
    ) -> Result<(Self, Team)> {
        let heap = endpoint.heap()?;
        if rank >= size {
            return Err(Error::Invalid(format!(
                "the rank is {rank}, but must be less than the world size, {size}"
            )));
        }
        if size > MOST_MEMBERS {
            return Err(Error::Team(format!(
                "there are {size} ranks, and a team can have {MOST_MEMBERS}. {PER_NODE}"
            )));
        }
        let own = RankInfo {
            rank,
            size,
            server: heap.server_name,
            nonce: pinhold_ipc::socket::random()?,
            gpu: heap.uuid,
            backend: heap.gpu.driver.name().into(),
            node: rank_info::node(),
            host: rank_info::host(),
        };
        let offered = (heap.server).offer(own.nonce, Peer::handshake(&heap.leases)?);
        store.set(rank, &own.to_string())?;

        let (mut found, mut agrees) = (vec![None; size], vec![false; size]);
        found[rank] = Some((own.nonce, None));
        // A rank that gives up and tries again has new info. So each offers the digest of the
        // info that it has, and reads on until all offer the same.
        let mut _digest = None;
        loop {
            for other in (0..size).filter(|&other| other != rank) {
                let known = found[other].as_ref().map(|&(nonce, _)| nonce);
                if let Some((info, message)) = Self::find(&own, other, known, store, wait)? {
                    found[other] = Some((info.nonce, Some(heap.add_peer(&info, message)?)));
                    agrees.fill(false);
                }
            }
            let mut absent: Vec<_> = (0..size).filter(|&r| found[r].is_none()).collect();
            if absent.is_empty() {
                let key = digest(found.iter().flatten(), "agreed");
                _digest = Some(heap.server.offer(key, Message::default()));
                for (other, (_, peer)) in found.iter().flatten().enumerate() {
                    if let Some(peer) = peer.as_ref().filter(|_| !agrees[other]) {
                        let pause = || wait.pause(CALL, || format!("rank {other}"));
                        agrees[other] = peer.fetch(key, pause)?.is_some();
                        absent.extend((!agrees[other]).then_some(other));
                    }
                }
                if absent.is_empty() {
                    break;
                }
            }
            wait.pause(CALL, || ranks(absent))?;
        }
        let rank_table = Self {
            ranks: found.into_iter().flatten().collect(),
            rank,
            endpoint: endpoint.clone(),
        };
        let team = rank_table.form(&Vec::from_iter(0..size), true, wait)?;
        // No rank goes on to another assembly while info of this one could pass for new.
        store.finish();
        drop(offered);
        team.rejoin(CALL, wait)?;
        Ok((rank_table, team))
    }

    /// A rank's info and handshake, if it is in an assembly, and its nonce is not the `known`.
    fn find(
        own: &RankInfo,
        rank: usize,
        known: Option<u64>,
        store: &mut dyn Store,
        wait: &mut Wait,
    ) -> Result<Option<(RankInfo, Message)>> {
        let Some(text) = store.get(rank, wait)? else {
            return Ok(None);
        };
        let info = RankInfo::parse(&text).filter(|info| info.rank == rank);
        let info = info.ok_or_else(|| {
            Error::Team(format!(
                "rank {rank}'s entry in the store is malformed, or from another version: run the \
                 same pinhold on every rank"
            ))
        })?;
        if known == Some(info.nonce) {
            return Ok(None);
        }
        if info.node != own.node {
            return Err(Error::Team(format!(
                "the group spans nodes: rank {} is on {} ({}), and rank {rank} on {} ({}). {PER_NODE}",
                own.rank, own.host, own.node, info.host, info.node
            )));
        }
        let pause = || wait.pause(CALL, || format!("rank {rank}"));
        let Some(message) = fd_passing::fetch(&info.server.to_string(), info.nonce, pause)? else {
            return Ok(None);
        };
        if (info.size, &info.backend) != (own.size, &own.backend) {
            return Err(Error::Team(format!(
                "rank {} has a world size of {} on the {} backend, and rank {rank} has {} on {}: \
                 give every rank the same",
                own.rank, own.size, own.backend, info.size, info.backend
            )));
        }
        Ok(Some((info, message)))
    }

    /// Forms the team of `ranks`, which are in rising order and include this one. It waits for
    /// them, and for no other.
    pub fn team(&self, ranks: &[usize], wait: &mut Wait) -> Result<Team> {
        let (rank, size) = (self.rank, self.ranks.len());
        let fault = if !ranks.is_sorted_by(|a, b| a < b) {
            "name each rank once".into()
        } else if ranks.last().is_some_and(|&last| last >= size) {
            format!("the world has only {size} ranks")
        } else if !ranks.contains(&rank) {
            format!("only its members form a team, and this is rank {rank}")
        } else {
            return self.form(ranks, false, wait);
        };
        let message = format!("cannot form the team {ranks:?}: {fault}");
        Err(Error::Invalid(message))
    }

    fn form(&self, ranks: &[usize], is_world: bool, wait: &mut Wait) -> Result<Team> {
        let purpose = if is_world { "world" } else { "team" };
        let key = digest(ranks.iter().map(|&rank| &self.ranks[rank]), purpose);
        let members = ranks.iter().map(|&r| (r, self.ranks[r].1.clone()));
        Team::form(&self.endpoint, key, members.collect(), wait)
    }
}
