//! Both mthca cards through their registers, with a driver that is small enough to be made wrong.

mod chains;
mod driver;
mod hostile;
mod limits;
#[path = "../mellanox/mod.rs"]
mod mellanox;
mod queues;
mod rings;
mod violations;

use bareverbs_model::Model;

const TAVOR: Model = Model::MthcaTavor;
const ARBEL: Model = Model::MthcaArbel;
const BOTH: [Model; 2] = [TAVOR, ARBEL];
