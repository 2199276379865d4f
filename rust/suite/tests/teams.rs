//! Teams whose ranks are threads, each on a simulated GPU that can be made to fail.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use pinhold_core::{Collective, Hold};
use pinhold_cpu::{Call, CpuDriver, DeviceBuffer, DeviceCall, Place};
use pinhold_suite::{Copier, CpuCopier, MIB};
use pinhold_symm::{
    Buffer, Channel, Directory, Endpoint, Error, Operation, RankTable, Team, Wait, rendezvous,
    rendezvous_part,
};

const AMPLE: Duration = Duration::from_secs(30);

fn within<T>(timeout: Duration, call: impl FnOnce(&mut Wait) -> T) -> T {
    call(&mut Wait::new(timeout, &mut || false))
}

/// Runs `body` on each rank, and then checks that it has given everything back.
fn on_ranks<T: Send>(
    size: usize,
    body: impl Sync + Fn(&CpuDriver, &RankTable, &Team) -> T,
) -> Vec<T> {
    let folder = tempfile::tempdir().unwrap();
    let run = |rank| {
        let gpu = CpuDriver::default();
        let endpoint = Endpoint::open(Arc::new(gpu.clone()), 0).unwrap();
        let store = &mut Directory::new(folder.path()).unwrap();
        let met = within(AMPLE, |w| {
            RankTable::assemble(&endpoint, store, rank, size, w)
        });
        let (rank_table, team) = met.unwrap();
        let result = body(&gpu, &rank_table, &team);
        barrier(&team);
        drop((team, rank_table, endpoint));
        assert_eq!(
            (gpu.live_objects(), gpu.live_device_objects()),
            ((0, 0), [0; 3])
        );
        result
    };
    thread::scope(|scope| {
        let ranks: Vec<_> = (0..size)
            .map(|rank| scope.spawn(move || run(rank)))
            .collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn barrier(team: &Team) {
    within(AMPLE, |w| {
        Operation::Barrier.perform(team, Channel::Internal, w)
    })
    .unwrap();
}

fn holding(team: &Team, size: usize, value: u64) -> Buffer {
    let buffer = team.endpoint().allocate(size).unwrap();
    // SAFETY: the buffer is aligned, and no other rank has it yet.
    unsafe { (buffer.place.address as *mut u64).write(value) };
    buffer
}

/// Pairs `buffer`, and reads each member's first word.
fn exchange(
    team: &Team,
    buffer: &Buffer,
    pad: usize,
    timeout: Duration,
) -> Result<Vec<u64>, Error> {
    let paired = within(timeout, |w| rendezvous(team, buffer.place.address, pad, w))?;
    let read = |rank| {
        let view = team.view(paired.handle, rank).unwrap();
        // SAFETY: the view keeps the word, and its owner wrote it before the rendezvous.
        unsafe { (view.place.address as *const u64).read() }
    };
    Ok((0..team.size()).map(read).collect())
}

#[test]
fn a_driver_failure_fails_a_rendezvous_on_every_member_or_on_none() {
    use DeviceCall::*;
    for (call, after) in [CreatePage, ReserveAddresses, Map, Grant]
        .into_iter()
        .flat_map(|c| [(c, 0), (c, 1), (c, 2)])
    {
        let failed = on_ranks(3, |gpu, _, team| {
            let buffer = holding(team, 4 * MIB, team.rank() as u64);
            if team.rank() == 1 {
                gpu.fail_device(call, after, 100);
            }
            let first = exchange(team, &buffer, 9216, AMPLE);
            gpu.fail_device(call, 0, 0);
            if let Err(error) = &first {
                assert!(team.rank() == 1 || error.to_string().contains("rank 1 could not"));
            }
            assert_eq!(exchange(team, &buffer, 9216, AMPLE).unwrap(), [0, 1, 2]);
            first.is_err()
        });
        assert_eq!(
            failed,
            [call != CreatePage || after == 0; 3],
            "{call:?} {after}"
        );
    }
}

#[test]
fn parts_are_paired_anew_unless_every_member_names_the_same_rendezvous() {
    on_ranks(2, |_, _, team| {
        let (rank, other) = (team.rank(), 1 - team.rank());
        let buffer = team.endpoint().allocate(MIB).unwrap();
        let part = |index: usize| buffer.place.address + 512 * index;
        for index in 0..3 {
            // SAFETY: the word is aligned, and is in the buffer.
            unsafe { (part(index) as *mut usize).write(index) };
        }
        let pair = |index, previous| {
            let (address, size) = (part(index), 8);
            let place = pinhold_symm::Place { address, size };
            let handle = within(AMPLE, |w| rendezvous_part(team, place, previous, 64, w))
                .unwrap()
                .handle;
            let [theirs, _] = team.addresses(handle).unwrap()[other];
            // SAFETY: the rendezvous keeps the word, and its owner wrote it before.
            (handle, unsafe { (theirs as *const usize).read() })
        };
        let [first, second] = [0, 1].map(|index| pair(index, None).0);
        assert_eq!(pair(0, Some(first)), (first, 0));

        let (crossed, seen) = pair(rank, Some([first, second][rank]));
        assert_eq!(seen, other);
        assert!(matches!(
            team.addresses([first, second][rank]),
            Err(Error::Stale)
        ));

        let (handle, seen) = pair([0, 2][rank], [Some(crossed), None][rank]);
        assert_eq!(seen, [2, 0][rank]);
        team.unpair(handle);
        assert!(matches!(team.addresses(handle), Err(Error::Stale)));
    });
}

#[test]
fn a_buffer_that_is_dropped_in_a_green_context_waits_for_its_default_stream() {
    on_ranks(1, |gpu, _, team| {
        let (green, buffer) = (gpu.stream(), holding(team, MIB, 7));
        let (from, out) = (
            Place::Host(buffer.place.address),
            DeviceBuffer::new(vec![0; 8]),
        );
        green.copy(Place::Device(out.clone()), from, 8).unwrap();
        green.in_green_context(|_| drop(buffer));
        assert_eq!(team.endpoint().stats().unwrap().stream_held_bytes, MIB);
        let _next = holding(team, MIB, 9);
        green.synchronize().unwrap();
        assert_eq!(*out.bytes(), 7u64.to_ne_bytes());
    });
}

#[test]
fn no_failing_event_lets_a_buffer_be_reused_under_a_peers_copy() {
    let calls = [Call::CreateEvent, Call::RecordEvent, Call::QueryEvent];
    for (call, after) in calls.into_iter().flat_map(|c| [(c, 0), (c, 1), (c, 2)]) {
        on_ranks(2, |gpu, _, team| {
            let (copier, endpoint, other) = (CpuCopier::on(gpu), team.endpoint(), 1 - team.rank());
            // Only rank 0 copies, so nothing but its lease keeps rank 1's buffer.
            let copies = usize::from(team.rank() == 0);
            gpu.fail(call, after, 2);
            for round in 0..3 {
                let buffer = holding(team, MIB, 2 * round + team.rank() as u64);
                let paired = within(AMPLE, |w| rendezvous(team, buffer.place.address, 0, w));
                let view = team.view(paired.unwrap().handle, other).unwrap();
                for _ in 0..copies * (after + 1) {
                    copier.upload(view.place.address, 8);
                    assert!((endpoint.record_stream(view.place.address, copier.stream())).unwrap());
                }
                drop((view, buffer));
                barrier(team);
                endpoint.stats().unwrap();
                drop([(); 2].map(|()| holding(team, MIB, u64::MAX)));
                barrier(team);
                assert!(copies == 0 || copier.finish(8) == (2 * round + 1).to_ne_bytes());
            }
            assert!(copies == 0 || gpu.calls(call) > after);
            gpu.fail(call, 0, 0);
            endpoint.stats().unwrap();
            barrier(team);
        });
    }
}

#[test]
fn a_stream_a_graph_and_a_collective_each_keep_a_buffer() {
    on_ranks(1, |gpu, _, team| {
        let (copier, endpoint) = (CpuCopier::on(gpu), team.endpoint());
        for hold in [Hold::Stream, Hold::Graph, Hold::Collective] {
            let buffer = holding(team, MIB, 7);
            let (address, mut collective) = (buffer.place.address, Collective::default());
            let send = || {
                copier.upload(address, 8);
                assert!(endpoint.record_stream(address, copier.stream()).unwrap());
            };
            let graph = (hold == Hold::Graph).then(|| copier.capture(send).unwrap());
            match hold {
                Hold::Stream => send(),
                Hold::Collective => {
                    assert!(copier.upload(address, 8) && collective.hold(address).unwrap())
                }
                _ => {}
            }
            drop(buffer);
            assert_eq!(endpoint.stats().unwrap().held_bytes(), MIB, "{hold:?}");
            drop([(); 2].map(|()| holding(team, MIB, u64::MAX)));
            graph.inspect(|graph| copier.replay(graph));
            assert_eq!(copier.finish(8), 7u64.to_ne_bytes());
            collective.wait(&mut || false).unwrap();
            assert_eq!(endpoint.stats().unwrap().held_bytes(), 0);
        }
    });
}

#[test]
fn a_member_that_cannot_pin_its_control_block_is_named_and_may_try_again() {
    let gate = Barrier::new(2);
    on_ranks(2, |gpu, rank_table, world| {
        gpu.fail(Call::Register, 0, world.rank());
        let error = within(AMPLE, |w| rank_table.team(&[0, 1], w))
            .err()
            .unwrap();
        assert!(world.rank() == 1 || error.to_string().contains("rank 1 left"));
        gate.wait();
        barrier(&within(AMPLE, |w| rank_table.team(&[0, 1], w)).unwrap());
    });
}

#[test]
fn deadlines_that_race_with_arrivals_lose_no_barrier() {
    let passed = [(); 3].map(|()| AtomicUsize::new(0));
    let timeouts = on_ranks(3, |_, _, team| {
        let (mut rng, mut timeouts) = (fastrand::Rng::with_seed(team.rank() as u64), 0);
        for round in 1..=300 {
            passed[team.rank()].store(round, SeqCst);
            let mut attempt = || {
                let timeout = Duration::from_micros(rng.u64(..400));
                within(timeout, |w| {
                    Operation::Barrier.perform(team, Channel::Team(0), w)
                })
            };
            while attempt().is_err() {
                timeouts += 1;
            }
            assert!(passed.iter().all(|other| other.load(SeqCst) >= round));
            thread::sleep(Duration::from_micros(rng.u64(..200)));
        }
        timeouts
    });
    assert!(timeouts.iter().sum::<usize>() > 0);
}

#[test]
fn deadlines_that_race_with_arrivals_pair_no_wrong_buffers() {
    on_ranks(3, |_, _, team| {
        let mut rng = fastrand::Rng::with_seed(team.rank() as u64);
        for round in 0..100 {
            // Each size needs a new segment, so deadlines also fall between the two barriers.
            let buffer = holding(team, (3 + round % 7) * MIB, round as u64);
            let mut most_micros = 50;
            let found = loop {
                most_micros = (most_micros * 5 / 4).min(1_000_000);
                let timeout = Duration::from_micros(rng.u64(..most_micros));
                match exchange(team, &buffer, 0, timeout) {
                    Ok(found) => break found,
                    Err(error) => assert!(matches!(error, Error::Team(_))),
                }
            };
            assert_eq!(found, [round as u64; 3]);
            drop(buffer);
            team.endpoint().trim().unwrap();
        }
    });
}

#[test]
fn a_team_refuses_one_channel_too_many_and_keeps_the_rest() {
    on_ranks(2, |_, _, team| {
        barrier(team);
        let meet = |n| {
            within(AMPLE, |w| {
                Operation::Barrier.perform(team, Channel::Team(n), w)
            })
        };
        (0..2047).for_each(|channel| meet(channel).unwrap());
        assert!(
            meet(2047)
                .unwrap_err()
                .to_string()
                .contains("2048 channels")
        );
        meet(5).unwrap();
    });
}
