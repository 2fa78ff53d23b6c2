# What runs when no recipe is named. It chooses the start, what trains, the loss and the length, from the data, the
# hardware and the time, and then says whether training helped. A loss., optim. or inputs. key that you set is held.
#
#   unireco train --data sets/photos --out runs/photos --minutes 20
minutes: null
