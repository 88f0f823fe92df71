"""What only a team of agents needs: its options, its seating, sequential updates, partners and export."""
