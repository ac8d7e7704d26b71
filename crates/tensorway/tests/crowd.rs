//! One source and hundreds of peers. The source is a process of its own, so that the kernel can say
//! what it holds, and the peers are nodes of this one.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tensorway::{Config, Node, PutOptions, Ref, RegionMut, Wait};

const PEERS: usize = 256;
const THREADS: usize = 2;
const MAX_RINGS: usize = 16;
const LEN: usize = 1 << 19;
/// The peers read on until the slowest has had the value this often.
const ROUNDS: usize = 6;
const IS_SOURCE: &str = "TENSORWAY_TEST_SOURCE";

fn node(path: &str, threads: usize) -> Node {
    let mut config = Config::default();
    config.threads = threads;
    config.set("transports", path).unwrap();
    Node::new(config)
}

fn value() -> Vec<u8> {
    (0..LEN as u32 / 4).flat_map(|word| word.wrapping_mul(0x9E37_79B9).to_le_bytes()).collect()
}

/// Serves until its standard input closes.
fn be_the_source(path: &str) {
    let (source, mut options) = (node(path, THREADS), PutOptions::default());
    options.lend = true;
    println!("\n{}", source.put(Vec::new(), vec![value().into()], options).unwrap().to_token());
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

fn start_the_source() -> (Child, Ref) {
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "--nocapture", std::thread::current().name().unwrap()])
        .env(IS_SOURCE, "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
    let reference = lines.find_map(|line| Ref::from_token(&line).ok()).unwrap();
    (child, reference)
}

/// Tensorway's threads in a process, and the rings that it has mapped.
fn held_by(pid: u32) -> (usize, usize) {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let names = threads.map(|thread| read(thread.path().join("comm")));
    let rings = read(format!("/proc/{pid}/maps").into()).matches("tensorway-ring").count();
    (names.filter(|name| name.starts_with("tensorway-")).count(), rings)
}

fn all_are_served_fairly_within_the_caps(path: &str) {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    if std::env::var_os(IS_SOURCE).is_some() {
        return be_the_source(path);
    }
    let ((mut source, reference), expected) = (start_the_source(), value());
    let (start, unfinished) = (Barrier::new(PEERS), AtomicUsize::new(PEERS));
    // The threads leave the barrier one by one, and the first have the source to themselves.
    let absent = AtomicUsize::new(PEERS);
    let read = || {
        let (reader, mut gets, mut counted) = (node(path, 1), 0, 0);
        start.wait();
        while unfinished.load(Relaxed) > 0 {
            let out = RegionMut::from(vec![0; LEN]);
            let got = reader.open([&reference], Wait::default()).and_then(|mut get| {
                get.land_in(0, 0, out.clone().into(), "out")?;
                get.finish(false)
            });
            if got.is_err() || out.to_vec() != expected {
                unfinished.store(0, Relaxed);
                panic!("a get failed or had wrong bytes: {:?}", got.err());
            }
            gets += 1;
            if gets == 1 {
                absent.fetch_sub(1, Relaxed);
            }
            if absent.load(Relaxed) > 0 {
                continue;
            }
            counted += 1;
            if counted == ROUNDS {
                let _ = unfinished.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
            }
        }
        assert_eq!(reader.counters().unwrap()[path].nbytes, (gets * LEN) as u64);
        counted
    };
    let (mut threads, mut rings) = (0, 0);
    let mut gets: Vec<_> = std::thread::scope(|scope| {
        let peers: Vec<_> = (0..PEERS).map(|_| scope.spawn(read)).collect();
        while !peers.iter().all(|peer| peer.is_finished()) {
            let now = held_by(source.id());
            (threads, rings) = (threads.max(now.0), rings.max(now.1));
            std::thread::sleep(Duration::from_millis(5));
        }
        peers.into_iter().map(|peer| peer.join().unwrap()).collect()
    });
    assert!(source.wait().unwrap().success());

    gets.sort_unstable();
    let (least, median, most) = (gets[0], gets[PEERS / 2], gets[PEERS - 1]);
    println!("{path}: {least} to {most} gets a peer, median {median}; {rings} rings");
    // Idle rings add the one thread that gives their memory back.
    assert_eq!(threads, THREADS + usize::from(path == "shm"));
    assert!(rings <= MAX_RINGS && (rings > 0) == (path == "shm"), "{rings} rings");
    // The peers compete for cores too, which is what the slack is for.
    assert!(most <= 8 * least, "one peer had {least} gets while another had {most}");
}

#[test]
fn a_crowd_on_one_host_is_served_fairly_within_the_caps() {
    all_are_served_fairly_within_the_caps("shm");
}

#[test]
fn a_crowd_over_tcp_is_served_fairly_within_the_caps() {
    all_are_served_fairly_within_the_caps("tcp");
}
