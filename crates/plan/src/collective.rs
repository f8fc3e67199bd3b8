//! The collectives, and how nccl-tests counts their bytes.

use base::words::words;
use clap::ValueEnum;

words! {
    #[derive(ValueEnum)]
    Collective { AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast }
}

impl Collective {
    pub fn in_library(self) -> backends::Collective {
        match self {
            Self::AllReduce => backends::Collective::AllReduce,
            Self::AllGather => backends::Collective::AllGather,
            Self::ReduceScatter => backends::Collective::ReduceScatter,
            Self::AllToAll => backends::Collective::AllToAll,
            Self::Broadcast => backends::Collective::Broadcast,
        }
    }

    /// Each rank has a share of the buffer.
    pub fn is_shared_out(self) -> bool {
        !matches!(self, Self::AllReduce | Self::Broadcast)
    }

    /// What every size is a multiple of: a float, or 16 bytes for each rank that has a share.
    pub fn granule(self, ranks: usize) -> u64 {
        if self.is_shared_out() { 16 * ranks as u64 } else { 4 }
    }

    /// `size`, rounded down to that. It may be 0.
    pub fn fitted(self, size: u64, ranks: usize) -> u64 {
        size - size % self.granule(ranks)
    }

    /// The bus bandwidth over the algorithm's. It makes the figure that of a rank's link, whatever the number of ranks.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            Self::Broadcast => 1.0,
            _ => others,
        }
    }

    /// In place, the ranks of an all-to-all would overwrite what they have yet to send.
    pub fn runs_in_place(self) -> bool {
        self != Self::AllToAll
    }
}

#[cfg(test)]
mod tests {
    use super::Collective::*;

    #[test]
    fn bytes_are_counted_as_in_nccl_tests() {
        let all = [AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast];
        assert_eq!(all.map(|it| it.bus_factor(8)), [1.75, 0.875, 0.875, 0.875, 1.0]);
        assert_eq!(all.map(|it| it.fitted(1003, 3)), [1000, 960, 960, 960, 1000]);
    }
}
