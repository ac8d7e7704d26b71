//! One process's end of every transfer.

pub(crate) mod dispatch;
pub(crate) mod store;

use std::sync::Arc;

use tensorway_sys::fork::ProcessLocal;
use tensorway_sys::sync::RwLock;

use crate::collective::Groups;
use crate::memory::{Pool, Workers};
use crate::object::{Imports, Objects};
use crate::peer::Network;
use crate::runtime::wait::Deadline;
use crate::stats::{Stats, TransferLog};
use crate::store::Stores;
use crate::{Block, Config, Error, ErrorKind, Result, Wait};

/// Holds values, serves them from threads of its own, and gets those of others.
///
/// A process normally has one, shared between its threads. It opens no socket and starts no
/// thread until it needs to. Dropping it releases its values. A forked child must make a new one.
pub struct Node(ProcessLocal<Parts>);

pub(crate) struct Parts {
    // Declared first, so that the threads end before what they use.
    pub network: Network,
    pub objects: Arc<Objects>,
    pub imports: Imports,
    pub groups: Arc<Groups>,
    pub stores: Arc<Stores>,
    pub pool: Arc<Pool>,
    pub workers: Workers,
    pub transfer_log: TransferLog,
    config: RwLock<Config>,
}

impl Parts {
    pub fn deadline(&self, wait: Wait) -> Deadline {
        wait.start(self.config.read().timeout)
    }
}

impl Node {
    /// Makes a node with a new identity and secret.
    pub fn new(config: Config) -> Self {
        Self(ProcessLocal::new(Parts {
            network: Network::new(&config),
            objects: Arc::new(Objects::new(&config)),
            imports: Imports::default(),
            groups: Arc::default(),
            stores: Arc::default(),
            pool: Pool::new(config.pool_limit),
            workers: Workers::new(config.threads),
            transfer_log: TransferLog::default(),
            config: RwLock::new(config),
        }))
    }

    pub(crate) fn parts(&self) -> Result<&Parts> {
        if self.0.is_inherited() {
            return Err(Error::new(
                ErrorKind::Config,
                "this node belongs to the parent process; a forked child needs its own",
            ));
        }
        Ok(&self.0)
    }

    /// The settings in force.
    pub fn config(&self) -> Result<Config> {
        Ok(self.parts()?.config.read().clone())
    }

    /// Changes the settings. Once the node has put a value or called a peer, only `timeout`,
    /// `pool_limit` and `log` may change.
    pub fn reconfigure(&self, new: Config) -> Result<()> {
        let parts = self.parts()?;
        let mut config = parts.config.write();
        let fixed = |config: &Config| Config {
            timeout: new.timeout,
            pool_limit: new.pool_limit,
            log: new.log,
            ..config.clone()
        };
        if fixed(&config) != new {
            new.check()?;
            parts.network.reconfigure(&new)?;
            parts.workers.set_threads(new.threads);
        }
        parts.objects.reconfigure(&new);
        parts.pool.set_limit(new.pool_limit);
        *config = new;
        Ok(())
    }

    /// What this node holds and has lately moved.
    pub fn stats(&self) -> Result<Stats> {
        let parts = self.parts()?;
        Ok(Stats {
            refs: parts.objects.live(),
            pool: parts.pool.stats(),
            transfers: parts.transfer_log.recent(),
        })
    }

    /// Warm memory from the pool, as a get's results have. Its contents are unspecified.
    pub fn allocate(&self, lens: &[usize]) -> Result<Vec<Block>> {
        self.parts()?.pool.private(lens)
    }

    /// Gives the warm memory that is not in use back to the system, and says how many bytes.
    pub fn trim(&self) -> Result<usize> {
        let parts = self.parts()?;
        Ok(parts.pool.trim() + parts.objects.rings.trim() + parts.network.trim())
    }
}
