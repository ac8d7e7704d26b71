//! Lends 256 MiB to a child process, which reads it and says how fast that went.
//!
//!     cargo run --release --example two_processes

use std::error::Error;
use std::io::Write;
use std::process::{Command, Stdio};

use tensorway::{Config, Node, PutOptions, Ref, Wait};

fn main() -> Result<(), Box<dyn Error>> {
    let node = Node::new(Config::from_env()?);
    if std::env::args().len() > 1 { read(&node) } else { serve(&node) }
}

fn serve(node: &Node) -> Result<(), Box<dyn Error>> {
    let mut options = PutOptions::default();
    options.lend = true;
    options.readers = Some(1);
    let reference = node.put(b"sevens".to_vec(), vec![vec![7; 256 << 20].into()], options)?;

    // A token holds a secret, so it goes through a pipe and not on the command line.
    let mut child =
        Command::new(std::env::current_exe()?).arg("read").stdin(Stdio::piped()).spawn()?;
    child.stdin.take().ok_or("no pipe")?.write_all(reference.to_token().as_bytes())?;
    assert!(child.wait()?.success());
    Ok(node.wait(&reference, Wait::default())?)
}

fn read(node: &Node) -> Result<(), Box<dyn Error>> {
    let reference = Ref::from_token(&std::io::read_to_string(std::io::stdin())?)?;
    for _ in 0..3 {
        let value = node.get(&reference, Wait::default())?;
        assert!(value.buffers[0].iter().all(|&byte| byte == 7));
    }
    for transfer in node.stats()?.transfers {
        let speed = transfer.nbytes as f64 / transfer.time.as_secs_f64() / 1e9;
        println!("{reference} over {}: {speed:.1} GB/s", transfer.path);
    }
    Ok(node.done(&reference, Wait::default())?)
}
