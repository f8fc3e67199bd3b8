//! What a transport guarantees between two given ends, and the rows that it therefore cannot run.

use anyhow::Result;

use crate::failure::fail;
use crate::plan::units::show_size;
use crate::plan::{Notify, Role, RowPlan, Test};

#[derive(Clone, Debug)]
pub struct Guarantees {
    /// What users call it, for refusals.
    pub name: &'static str,
    /// A message that completed has arrived, exactly once.
    pub reliable: bool,
    /// Messages land in the order of their posting, and the last byte of each lands last.
    pub ordered: bool,
    /// A completion does not prove that the peer can see the data, so a read must follow before the payload is checked.
    pub needs_flush: bool,
    /// The largest message, and the port that sets that limit.
    pub max_message: Option<(u64, String)>,
    /// The peer's CPU takes no part in a write or a read.
    pub one_sided: bool,
    /// It posts work requests, which can be batched, left unsignalled, and given immediate data.
    pub work_requests: bool,
    /// A send that finds no receive waits for one.
    pub waits_for_receives: bool,
    /// Both ends have responder resources, which reads need.
    pub responder_resources: bool,
}

impl Guarantees {
    pub fn check_size(&self, size: u64) -> Result<()> {
        if let Some((most, port)) = self.max_message.as_ref().filter(|(most, _)| size > *most) {
            let size = show_size(size);
            let most = show_size(*most);
            fail!(
                Unsupported,
                "a message of {size} is past the limit of {most} on {port}; use --span for a larger working set"
            );
        }
        Ok(())
    }

    /// Refuses a row that needs more than is guaranteed.
    pub fn check(&self, row: &RowPlan) -> Result<()> {
        self.check_size(row.size)?;
        let Self { name, .. } = self;
        let needs = row.op.needs();
        if needs.reliable_transport && !self.reliable {
            fail!(Unsupported, "{name} is not reliable, so it has no {}; use --op write or send", row.op);
        }
        if needs.responder_resource && !self.responder_resources {
            fail!(Unsupported, "one of these NICs cannot do RDMA {}s; use --op write or send", row.op);
        }
        if row.notify == Some(Notify::Poll) && !(self.ordered && self.one_sided) {
            fail!(Unsupported, "over {name} a write cannot be seen by polling its last byte; use --notify immediate");
        }
        if row.test == Test::Bw && row.receives(Role::Server) && !self.waits_for_receives {
            fail!(
                Unsupported,
                "{name} ends a connection whose receiver falls behind, so it has no send bandwidth; use --op write"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Op;

    #[test]
    fn a_row_is_refused_for_just_the_guarantee_that_it_needs() {
        let all = || Guarantees {
            name: "it",
            reliable: true,
            ordered: true,
            needs_flush: false,
            max_message: None,
            one_sided: true,
            work_requests: true,
            waits_for_receives: true,
            responder_resources: true,
        };
        let rows = [
            RowPlan::example(Op::Write, Test::Bw, 1 << 20),
            RowPlan::example(Op::Read, Test::Bw, 8),
            RowPlan::example(Op::Send, Test::Bw, 8),
            RowPlan::example(Op::Send, Test::Lat, 8),
            RowPlan { notify: Some(Notify::Poll), ..RowPlan::example(Op::Write, Test::Lat, 8) },
        ];
        let refused =
            |guarantees: Guarantees| Vec::from_iter((0..rows.len()).filter(|at| guarantees.check(&rows[*at]).is_err()));
        assert_eq!(refused(all()), [0; 0]);
        assert_eq!(refused(Guarantees { max_message: Some((8, "a:1".into())), ..all() }), [0]);
        assert_eq!(refused(Guarantees { reliable: false, ..all() }), [1]);
        assert_eq!(refused(Guarantees { responder_resources: false, ..all() }), [1]);
        assert_eq!(refused(Guarantees { waits_for_receives: false, ..all() }), [2]);
        assert_eq!(refused(Guarantees { ordered: false, ..all() }), [4]);
    }
}
