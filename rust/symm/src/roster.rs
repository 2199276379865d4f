//! Rosters: ranks that know each other, any of which can form a team.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use crate::card::{self, Card};
use crate::error::ranks;
use crate::peer::Peer;
use crate::post::Parcel;
use crate::{Endpoint, Error, MOST_MEMBERS, Result, Store, Team, Wait, post};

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
pub struct Roster {
    ranks: Vec<Rank>,
    rank: usize,
    endpoint: Arc<Endpoint>,
}

impl Roster {
    /// Meets all `size` ranks, and also returns the team of them all.
    pub fn assemble(
        endpoint: &Arc<Endpoint>,
        store: &mut dyn Store,
        rank: usize,
        size: usize,
        wait: &mut Wait,
    ) -> Result<(Self, Team)> {
        let core = endpoint.core()?;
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
        let own = Card {
            rank,
            size,
            post: core.post_name,
            nonce: card::random()?,
            gpu: core.uuid,
            backend: core.gpu.driver.name().into(),
            node: card::node(),
            host: card::host(),
        };
        let offered = (core.post).offer(own.nonce, Peer::introduction(&core.tickets)?);
        store.set(rank, &own.to_string())?;

        let (mut found, mut agrees) = (vec![None; size], vec![false; size]);
        found[rank] = Some((own.nonce, None));
        // A rank that gives up and tries again has a new card. So each offers the digest of the
        // cards that it has, and reads on until all offer the same.
        let mut _digest = None;
        loop {
            for other in (0..size).filter(|&other| other != rank) {
                let known = found[other].as_ref().map(|&(nonce, _)| nonce);
                if let Some((card, parcel)) = Self::find(&own, other, known, store, wait)? {
                    found[other] = Some((card.nonce, Some(core.befriend(&card, parcel)?)));
                    agrees.fill(false);
                }
            }
            let mut absent: Vec<_> = (0..size).filter(|&r| found[r].is_none()).collect();
            if absent.is_empty() {
                let key = digest(found.iter().flatten(), "agreed");
                _digest = Some(core.post.offer(key, Parcel::default()));
                for (other, (_, peer)) in found.iter().flatten().enumerate() {
                    if let Some(peer) = peer.as_ref().filter(|_| !agrees[other]) {
                        let pause = || wait.pause(CALL, || format!("rank {other}"));
                        agrees[other] = post::fetch(&peer.post.to_string(), key, pause)?.is_some();
                        absent.extend((!agrees[other]).then_some(other));
                    }
                }
                if absent.is_empty() {
                    break;
                }
            }
            wait.pause(CALL, || ranks(absent))?;
        }
        let roster = Self {
            ranks: found.into_iter().flatten().collect(),
            rank,
            endpoint: endpoint.clone(),
        };
        let team = roster.form(&Vec::from_iter(0..size), true, wait)?;
        // No rank goes on to another assembly while a card of this one could pass for new.
        store.finish();
        drop(offered);
        team.rejoin(CALL, wait)?;
        Ok((roster, team))
    }

    /// A rank's card and introduction, if it is in an assembly, and its nonce is not the `known`.
    fn find(
        own: &Card,
        rank: usize,
        known: Option<u64>,
        store: &mut dyn Store,
        wait: &mut Wait,
    ) -> Result<Option<(Card, Parcel)>> {
        let Some(text) = store.get(rank, wait)? else {
            return Ok(None);
        };
        let card = Card::parse(&text).filter(|card| card.rank == rank);
        let card = card.ok_or_else(|| {
            Error::Team(format!(
                "rank {rank}'s entry in the store is malformed, or from another version: run the \
                 same pinhold on every rank"
            ))
        })?;
        if known == Some(card.nonce) {
            return Ok(None);
        }
        if card.node != own.node {
            return Err(Error::Team(format!(
                "the group spans nodes: rank {} is on {} ({}), and rank {rank} on {} ({}). {PER_NODE}",
                own.rank, own.host, own.node, card.host, card.node
            )));
        }
        let pause = || wait.pause(CALL, || format!("rank {rank}"));
        let Some(parcel) = post::fetch(&card.post.to_string(), card.nonce, pause)? else {
            return Ok(None);
        };
        if (card.size, &card.backend) != (own.size, &own.backend) {
            return Err(Error::Team(format!(
                "rank {} has a world size of {} on the {} backend, and rank {rank} has {} on {}: \
                 give every rank the same",
                own.rank, own.size, own.backend, card.size, card.backend
            )));
        }
        Ok(Some((card, parcel)))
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
        Err(Error::Invalid(format!(
            "cannot form the team {ranks:?}: {fault}"
        )))
    }

    fn form(&self, ranks: &[usize], is_world: bool, wait: &mut Wait) -> Result<Team> {
        let purpose = if is_world { "world" } else { "team" };
        let key = digest(ranks.iter().map(|&rank| &self.ranks[rank]), purpose);
        let members = ranks.iter().map(|&r| (r, self.ranks[r].1.clone()));
        Team::form(&self.endpoint, key, members.collect(), wait)
    }
}
