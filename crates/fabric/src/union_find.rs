//! Sets of numbers that are joined pair by pair.

pub struct UnionFind(Vec<usize>);

impl UnionFind {
    pub fn new(members: usize) -> Self {
        Self((0..members).collect())
    }

    /// The least member of its set.
    pub fn find(&mut self, mut member: usize) -> usize {
        while self.0[member] != member {
            self.0[member] = self.0[self.0[member]];
            member = self.0[member];
        }
        member
    }

    pub fn join(&mut self, a: usize, b: usize) {
        let (a, b) = (self.find(a), self.find(b));
        self.0[a.max(b)] = a.min(b);
    }
}
